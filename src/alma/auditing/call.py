"""The command or the Python call that made a run, and variations of it to suggest."""

import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from alma.serialising import to_plain

FLAGS = {"constraints": "constraint"}
"""The keywords whose flag is repeated, and so is in the singular."""


@dataclass(frozen=True)
class Option:
    name: str
    value: Any = None
    """A number, a text or a list of them. None stands for a variable of the option's name."""


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[str, ...] = ("model", "data")
    options: tuple[Option, ...] = ()
    in_python: bool = False

    def __str__(self) -> str:
        if self.in_python:
            words = [*self.arguments, *map(_as_keyword, self.options)]
            return f"alma.{self.function}({', '.join(words)})"
        flags = [word for option in self.options for word in _as_flags(option)]
        return shlex.join(["alma", self.function, *self.arguments, *flags])

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.options)

    def value(self, name: str) -> Any:
        return next((option.value for option in self.options if option.name == name), None)

    def only(self, names: Collection[str]) -> "Call":
        return replace(self, options=tuple(o for o in self.options if o.name in names))

    def without(self, *names: str) -> "Call":
        return replace(self, options=tuple(o for o in self.options if o.name not in names))

    def given(self, **options: Any) -> "Call":
        added = tuple(Option(name, value) for name, value in options.items())
        return replace(self, options=self.without(*options).options + added)


def _as_keyword(option: Option) -> str:
    if option.name == "eps" and isinstance(option.value, list):
        return f"eps=[{', '.join(_in_levels(eps) or repr(to_plain(eps)) for eps in option.value)}]"
    if option.name == "eps" and (levels := _in_levels(option.value)):
        return f"eps={levels}"
    text = option.name if option.value is None else repr(to_plain(option.value))
    return f"{option.name}={text}"


def _in_levels(eps: Any) -> str:
    """Return 8/255 for a float that is just that, and has no short form of its own."""
    if not isinstance(eps, float) or len(repr(eps)) < 10 or not 0 < eps <= 1:
        return ""
    levels = round(eps * 255, 2)
    return f"{levels:g}/255" if levels / 255 == eps else ""


def _as_flags(option: Option) -> Iterator[str]:
    name = FLAGS.get(option.name, option.name.replace("_", "-"))
    if isinstance(option.value, bool):
        yield f"--{name}" if option.value else f"--no-{name}"
        return
    for value in option.value if isinstance(option.value, list) else [option.value]:
        yield f"--{name}"
        plain = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        yield (_in_levels(value) or plain) if option.name == "eps" else plain

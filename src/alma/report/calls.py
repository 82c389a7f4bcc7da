"""The command or Python call that made a run, and variations of it."""

import ast
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from alma.auditing.summary import Origin
from alma.problem.goals.words import NAMED_GOALS

SWITCHES = {
    *("overwrite", "json", "universal", "smallest", "encoder_only", "skip_unreadable", "repairs"),
    *("run_code", "prove", "tighten"),
}
"""The flags of an audit that take no value."""


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[str, ...]
    options: tuple[tuple[str, str], ...]
    """Each option's name, and all that is written for it."""
    in_python: bool

    @classmethod
    def of(cls, origin: Origin) -> "Call":
        if origin.command.startswith("alma."):
            return _from_python(origin)
        return _from_shell(origin)

    def __str__(self) -> str:
        words = [*self.arguments, *(text for _, text in self.options)]
        if self.in_python:
            return f"alma.{self.function}({', '.join(words)})"
        return " ".join(["alma", self.function, *words])

    def value(self, name: str) -> str | None:
        """Return what a command gave for a flag that takes a value."""
        for given, text in reversed(self.options):
            if given == name and not self.in_python:
                words = shlex.split(text)
                return words[1] if words[1:] else words[0].partition("=")[2]
        return None

    def only(self, names: Collection[str]) -> "Call":
        return replace(self, options=tuple(pair for pair in self.options if pair[0] in names))

    def without(self, *names: str) -> "Call":
        return self.only({name for name, _ in self.options} - set(names))

    def given(self, **options: Any) -> "Call":
        added = tuple((name, self._written(name, value)) for name, value in options.items())
        return replace(self, options=self.without(*options).options + added)

    def _written(self, name: str, value: Any) -> str:
        if self.in_python:
            return f"{name}={value!r}"
        flag = "--" + name.replace("_", "-")
        return flag if value is True else f"{flag} {shlex.quote(str(value))}"


def _from_shell(origin: Origin) -> Call:
    function, *words = shlex.split(origin.command)[1:] or ["audit"]
    options = []
    while words:
        if (word := words.pop(0)).startswith("--") and word != "--":
            name = word.partition("=")[0].removeprefix("--").removeprefix("no-").replace("-", "_")
            bare = "=" in word or name in SWITCHES or not words or words[0].startswith("--")
            options.append((name, shlex.join([word] if bare else [word, words.pop(0)])))
    arguments = shlex.quote(origin.model), shlex.quote(origin.data)
    return Call(function, arguments, tuple(options), in_python=False)


def _from_python(origin: Origin) -> Call:
    call = ast.parse(origin.command, mode="eval").body
    assert isinstance(call, ast.Call)
    texts = {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}
    texts = {name: _as_code(name, text) for name, text in texts.items() if text != "None"}
    names = list(origin.settings)
    of_goal = names[names.index("threat") + 1 : names.index("norm")] if "threat" in names else []
    if origin.goal.name not in NAMED_GOALS or set(of_goal) & texts.keys() - {"threshold"}:
        texts = {name: text for name, text in texts.items() if name not in of_goal}
        texts["goal"] = "goal"
    options = tuple((name, f"{name}={text}") for name, text in texts.items())
    return Call("audit", ("model", "data"), options, in_python=True)


def _as_code(name: str, text: str) -> str:
    """What was recorded only by its name or digest stands as a variable, named as the option."""
    if name == "threat" or re.search("[0-9a-f]{64}", text):
        return name
    return re.sub(r"\binf\b", "float('inf')", text)

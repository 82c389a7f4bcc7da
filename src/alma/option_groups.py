"""Give functions and commands the options that a dataclass declares as `Annotated[type, help]`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from typing import Any, TypeVar, get_args

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def takes(group: Any, *only: str) -> Callable[[F], F]:
    """List options in a function's signature and docstring. They reach it as `**options`."""

    def decorate(function: Any) -> Any:
        own = inspect.signature(function)
        listed = {name: p for name, p in own.parameters.items() if p.kind != p.VAR_KEYWORD}
        text = inspect.getdoc(function) or ""
        for option in fields(group):
            name, declared = option.name, getattr(option.type, "__metadata__", None)
            if declared and name in (only or [name]) and name not in listed:
                keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                listed[name] = keyword.replace(default=option.default, annotation=option.type)
                text += f"\n    {name}: {get_args(option.type)[1]}"
        signature = own.replace(parameters=list(listed.values()))

        @wraps(function)
        def checked(*args: Any, **options: Any) -> Any:
            signature.bind(*args, **options)
            return inspect.unwrap(function)(*args, **options)

        vars(checked)["__signature__"], checked.__doc__ = signature, text
        return checked

    return decorate


def pick(group: type[T], options: Mapping[str, Any], **more: Any) -> T:
    """Make `group` from those of the options that are its own."""
    names = inspect.signature(group).parameters
    return group(**{name: value for name, value in options.items() if name in names} | more)

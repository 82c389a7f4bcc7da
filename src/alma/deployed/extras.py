"""Import a framework that is an optional extra, or say how to install it."""

from importlib import import_module
from types import ModuleType

from alma.errors import AlmaError


def framework(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise AlmaError(
            f"This model needs {error.name}, which is not installed. "
            f"Run: pip install 'alma-audit[{extra}]'"
        ) from error

"""Recognise a library's classes by name, so that the library need not be imported."""

from collections.abc import Collection

from torch import nn


def library_class(module: nn.Module, library: str, names: Collection[str]) -> type | None:
    """Return the class of `library`, among `names`, that `module` is an instance of."""
    for base in type(module).__mro__:
        if base.__name__ in names and base.__module__.partition(".")[0] == library:
            return base
    return None


def autoencoder_class(kind: type, library: str) -> type | None:
    """Return the class of `library` that gives `kind` both `encode` and `decode`."""
    for base in kind.__mro__:
        is_whole = hasattr(base, "from_pretrained") and {"encode", "decode"} <= vars(base).keys()
        if is_whole and base.__module__.partition(".")[0] == library:
            return base
    return None


def outermost(model: nn.Module, classes: Collection[str]) -> list[str]:
    """Name the submodules that are of one of `classes`, and are not inside another such."""
    found: list[str] = []
    for name, module in model.named_modules():
        inside = bool(found) and name.startswith(f"{found[-1]}.")
        if not inside and any(base.__name__ in classes for base in type(module).__mro__):
            found.append(name)
    return found

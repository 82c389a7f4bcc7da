"""Build the user's own model from `file.py:factory` or `package.module:factory`."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.model.restore import seeded
from alma.rows import derive_seed

_SPECIFICATION = re.compile(r"(?P<place>.+\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")


def names_a_factory(text: str) -> bool:
    return _SPECIFICATION.fullmatch(text) is not None and not Path(text).exists()


def files_run_by(text: str) -> list[Path]:
    """Return the files that importing a factory starts from, without running any of them."""
    place = text.rpartition(":")[0]
    if place.endswith(".py"):
        return [Path(place).expanduser().absolute()]
    parts = place.split(".")
    stems = (Path(root, *parts[: n + 1]) for root in (".", *sys.path) for n in range(len(parts)))
    files = (
        Path(f"{stem}{end}{s}")
        for stem in stems
        for end in ("", "/__init__")
        for s in all_suffixes()
    )
    return list(dict.fromkeys(path.absolute() for path in files if path.is_file()))


def build_from_factory(text: str) -> Any:
    """Return what the factory returns. It may also be a class, or a ready model."""
    name = text.rpartition(":")[2]
    # Seeded, so that weights which the factory leaves random are the same when a run resumes.
    with seeded(0), _as_a_library(text):
        factory = _member(text)
        try:
            return factory if isinstance(factory, nn.Module) else factory()
        except AlmaError:
            raise
        except Exception as error:
            raise_if_out_of_memory(error)
            raise AlmaError(
                f"Calling {name}() failed ({first_line(error)}). "
                "Name a function that takes no arguments and returns the model."
            ) from error


def find(text: str) -> Any:
    """Return what `file.py:name` names, without calling it."""
    with seeded(0), _as_a_library(text):
        return _member(text)


def _member(text: str) -> Any:
    place, _, name = text.rpartition(":")
    module = _import(place)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise AlmaError(
            f"{place} defines no {name}. Name one of: {', '.join(own[:20]) or '(it has none)'}."
        ) from None


@contextmanager
def _as_a_library(text: str) -> Iterator[None]:
    """Hide our arguments from the user's code, and do not let it end our process."""
    place = text.rpartition(":")[0]
    arguments, sys.argv = sys.argv, [place]
    try:
        yield
    except SystemExit as error:
        raise AlmaError(
            f"{place} tried to exit, with {error.code!r}, while it was loaded. It is given no "
            'arguments. Move what it does as a script under `if __name__ == "__main__":`.'
        ) from error
    finally:
        sys.argv = arguments


def _import(place: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    is_file = place.endswith(".py")
    if is_file and not path.is_file():
        raise AlmaError(f"{place} does not exist. Give the path of the file that builds the model.")
    # As with `python file.py` and `python -m`, the model's neighbours must be importable.
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        if not is_file:
            return importlib.import_module(place)
        spec = importlib.util.spec_from_file_location(f"{path.stem}_{derive_seed(str(path))}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except Exception as error:
        raise AlmaError(
            f"Importing {place} failed ({first_line(error)}). Make it import without error first."
        ) from error
    return module

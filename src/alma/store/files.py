"""Files that survive a crash: atomic writes of versioned JSON, tensors and tables."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from alma.errors import AlmaError
from alma.results.plain import from_plain, to_plain
from alma.results.wording import printable

T = TypeVar("T")

FORMAT = 1
UNFINISHED = ".alma-partial"
"""The suffix of a file that is still being written."""
_BLANK = "\\s\v\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
FORMULA = f"^[\t\r]|^[{_BLANK}]*[-=+@]"
HARMLESS = "^ *(-+|[-+] ?[$€£]?[.,]?[0-9][0-9.,'’ \xa0\u202f]*([eE][-+]?[0-9]+)?[%$€£]?) *$"
"""A dash or a number, which a spreadsheet only shows."""


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


@contextmanager
def writing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Write a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + UNFINISHED)
    unfinished.unlink(missing_ok=True)  # in a stranger's folder, it may be a link to any file
    try:
        with unfinished.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    # Cloned, because safetensors refuses tensors that share memory.
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    write_bytes(path, safetensors.torch.save(plain, metadata))


def read_json(path: Path, newest_format: int = FORMAT) -> dict[str, Any]:
    """Read a JSON object whose `format` this release understands."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise AlmaError(f"{path} cannot be read ({error}). Restore or remake it.") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise AlmaError(f"{path} was not written by alma. Name a folder that alma made.")
    if content["format"] > newest_format:
        raise AlmaError(
            f"{path} has format {content['format']}, and this release reads up to "
            f"{newest_format}. Upgrade alma."
        )
    return content


def read_tensors(path: Path, without: Collection[str] = ()) -> dict[str, Tensor]:
    """Return copies. The library's own tensors map the file, which Windows then cannot replace."""
    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name not in without]  # noqa: SIM118
            return {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise AlmaError(
            f"{path} is missing, truncated or not a safetensors file ({error}). "
            "Copy it again, or delete it and repeat the command that made it."
        ) from error


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def write_result(path: Path, result: Any) -> None:
    write_json(path, {"format": FORMAT} | to_plain(result))


def read_result(path: Path, kind: type[T]) -> T:
    try:
        return from_plain(kind, read_json(path))
    except (TypeError, KeyError) as error:
        raise AlmaError(f"{path} lacks some of its entries. Delete it, and run again.") from error


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV in which a spreadsheet takes every name as text."""
    with writing(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(map(as_spreadsheet_text, header))
        cells = ([as_spreadsheet_text(v) if isinstance(v, str) else v for v in row] for row in rows)
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(cells)


def as_spreadsheet_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    cell = cell if cell.isprintable() else printable(cell)
    return "'" + cell if re.match(FORMULA, cell) and not re.match(HARMLESS, cell) else cell

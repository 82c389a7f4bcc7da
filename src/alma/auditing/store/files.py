"""JSON with a format's version, and tables, written whole or not at all."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from alma.atomic import write_bytes, writing
from alma.auditing.store import upgrade
from alma.errors import AlmaError
from alma.serialising import from_plain, to_plain
from alma.text import as_spreadsheet_text

T = TypeVar("T")

FORMAT = 2


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def read_json(path: Path, newest_format: int = FORMAT) -> dict[str, Any]:
    """Read a JSON object whose `format` this release understands, as the newest format."""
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
    return upgrade.json_file(path, content) if content["format"] == 1 else content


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

"""Tell a table from other data, and open it with the reader of its kind."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from alma.data.folders import PICTURES, SOUNDS, list_folder
from alma.data.table.sheets import Sheet
from alma.data.table.text_tables import PACKINGS, SUFFIXES, open_text
from alma.data.table.typed_tables import (
    ARROW_FORMATS,
    WORKBOOKS,
    is_arrow,
    open_arrow,
    open_frame,
    open_parts,
    open_workbook,
)
from alma.errors import AlmaError

_TEXT = (*SUFFIXES, *(text + packing for text in SUFFIXES for packing in PACKINGS), ".zip")


def is_table(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
        return is_arrow(source) or (pandas is not None and isinstance(source, pandas.DataFrame))
    path, _ = _with_worksheet(source)
    if path.is_dir():
        return _holds_only_parts(path)
    return path.name.lower().endswith((*_TEXT, *ARROW_FORMATS, *WORKBOOKS))


def open_sheet(source: Any, expected: Collection[str] = ()) -> Sheet:
    """Open a path or a DataFrame. Names that are `expected` help to find the header."""
    if not isinstance(source, str | os.PathLike):
        return open_arrow(source) if is_arrow(source) else open_frame(source)
    path, worksheet = _with_worksheet(source)
    if path.is_dir() and _holds_only_parts(path):
        files, notes = list_folder(path)
        # Spark's and Dask's own files begin with an underscore.
        parts = [f for f in files if f.suffix.lower() in ARROW_FORMATS and f.name[0] != "_"]
        sheet = open_parts(path, parts or files)
        sheet.notes += notes
        return sheet
    if not path.is_file():
        raise AlmaError(f"{source} is no file. Give a CSV, TSV, Parquet or .xlsx file.")
    if path.suffix.lower() in ARROW_FORMATS:
        return open_parts(path, [path])
    if path.suffix.lower() in WORKBOOKS:
        return open_workbook(path, worksheet, expected)
    return open_text(path, expected)


def _with_worksheet(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Split book.xlsx:name."""
    book, _, name = os.fspath(source).rpartition(":")
    if book.lower().endswith(WORKBOOKS) and not Path(source).exists():
        return Path(book).expanduser(), name
    return Path(source).expanduser(), None


def _holds_only_parts(folder: Path) -> bool:
    """Whether there is Parquet or Feather below `folder`, and no picture or sound."""
    found = False
    for _, _, names in os.walk(folder):
        suffixes = {Path(name).suffix.lower() for name in names}
        if suffixes & (PICTURES | SOUNDS):
            return False
        found = found or not suffixes.isdisjoint(ARROW_FORMATS)
    return found

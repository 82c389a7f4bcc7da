"""A table from any source, as a header and blocks of rows of text."""

import csv
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from alma.data.cells import is_number
from alma.errors import AlmaError, first_line
from alma.results.wording import printable

CELLS_A_BLOCK = 2**17
MOST_COLUMNS = 100_000
_HEAD = 100
"""The header is looked for in so many lines."""
_PARQUET = (".parquet", ".pq")
_TEXT = tuple(a + b for a in (".csv", ".tsv", ".tab", ".txt") for b in ("", ".gz", ".bz2", ".zst"))
_ROWS = pa.list_(pa.string())


@dataclass
class Sheet:
    what: str
    header: list[str]
    blocks: Iterator[Any] = field(default_factory=lambda: iter(()))
    """Record batches with each row's `cells`, and its `line` in a text file or else 0."""
    delimiter: str = ","
    index: Collection[str] = ()
    """The columns that pandas kept as an index."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 < len(self.header) <= MOST_COLUMNS:
            raise AlmaError(
                f"{self.what} has {len(self.header):,} columns, and the limits are 1 and "
                f"{MOST_COLUMNS:,}. Give a table with a header, or a wider one as an .npy array."
            )

    @property
    def rows_a_block(self) -> int:
        return max(1, CELLS_A_BLOCK // len(self.header))


def is_table(source: Any) -> bool:
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        path = Path(source).expanduser()
        return path.name.lower().endswith(_TEXT + _PARQUET) and not path.is_dir()
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    return pandas is not None and isinstance(source, pandas.DataFrame)


def key_of(name: str) -> str:
    """What two spellings of one name share, such as the user's and the one in attacked.csv."""
    plain = re.sub(r"\\[nrt]", " ", printable(normalize("NFKC", name))).lstrip("'")
    return " ".join(plain.split()).casefold()


def open_sheet(source: Any, expected: Collection[str] = ()) -> Sheet:
    """Open a path or a DataFrame. Names that are `expected` help to find a text file's header."""
    if not (isinstance(source, str) or hasattr(source, "__fspath__")):
        return _frame(source)
    path = Path(source).expanduser()
    if not path.is_file():
        raise AlmaError(f"{source} does not exist. Give a CSV, TSV or Parquet file.")
    if path.suffix.lower() in _PARQUET:
        return _parquet(path)
    return _text(path, {key_of(name) for name in expected})


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise AlmaError(
            f"{path} is not UTF-8 text: it has the byte {error.object[error.start]:#04x}, as "
            "UTF-16 and Windows encodings do. Save it as “CSV UTF-8”."
        ) from None
    except (OSError, pa.ArrowException) as error:
        raise AlmaError(
            f"{path} is truncated or not a readable table ({first_line(error)}). "
            "Save it again as CSV, TSV or Parquet."
        ) from error


def _lines(path: Path) -> Iterator[str]:
    with _explained(path), io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as file:
        yield from file


def _text(path: Path, expected: set[str]) -> Sheet:
    head = list(itertools.islice(_lines(path), _HEAD))
    _, delimiter, top, header = max(
        (_header(head, delimiter, expected) for delimiter in "\t;|,"), key=lambda found: found[0]
    )
    if not header:
        raise AlmaError(
            f"{path} has no header above its numbers, or no rows. "
            "Give it a first line that names each column, and then the rows."
        )
    sheet = Sheet(str(path), header, delimiter=delimiter)
    if title := [line.strip() for line in head[: top - 1] if line.strip(delimiter + " \r\n")]:
        sheet.notes.append(f"Text above the header of {path.name} was left out: {title[0][:60]!r}.")
    sheet.blocks = _text_blocks(_rows(path, sheet, top), sheet.rows_a_block)
    return sheet


def _header(head: list[str], delimiter: str, expected: set[str]) -> tuple[Any, str, int, list[str]]:
    """Return how well `delimiter` fits, itself, and the header's last line and its names."""
    reader, rows = csv.reader(head, delimiter=delimiter, skipinitialspace=True), {}
    with suppress(csv.Error):  # the reading itself reports it, with its line
        for row in reader:
            if names := _without_empty_end([cell.strip() for cell in row]):
                rows[reader.line_num] = names
    if not rows:
        return (0, 0, 0), delimiter, 0, []
    known = {line: len(expected & set(map(key_of, row))) for line, row in rows.items() if expected}
    numeric = {line: sum(map(is_number, row)) for line, row in rows.items()}
    width, alike = Counter(map(len, reversed(rows.values()))).most_common(1)[0]
    fit = max(known.values(), default=0), sum(numeric.values()), alike * (width > 1)
    if fit[0]:
        top = max(known, key=lambda line: known[line])
        return fit, delimiter, top, rows[top]
    usual = sorted(numeric.values())[len(rows) * 3 // 4]

    def is_no_data(line: int) -> bool:
        counted = [name for name in rows[line] if name] == list(map(str, range(max(usual, 2))))
        first = line == next(iter(rows))  # pandas names columns 0, 1, 2 where nobody else did
        wide = 2 * len(rows[line]) > width
        return not (wide and 2 * numeric[line] > usual) or (counted and first)

    above = itertools.takewhile(is_no_data, rows)
    top = max(above, key=lambda line: min(width, sum(map(bool, rows[line]))), default=0)
    return fit, delimiter, top, rows.get(top, [])


def _without_empty_end(row: list[str], least: int = 0) -> list[str]:
    while len(row) > least and not row[-1].strip():
        row.pop()
    return row


def _rows(path: Path, sheet: Sheet, top: int) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(_lines(path), top, None)
    reader = csv.reader(lines, delimiter=sheet.delimiter, skipinitialspace=True, strict=True)
    width, line, blank, between = len(sheet.header), top + 1, 0, 0
    try:
        for row in reader:
            if any(map(str.strip, row)):
                between = blank
                yield line, row if len(row) == width else _without_empty_end(row, width)
            else:
                blank += 1
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise AlmaError(
            f"{path} cannot be read from line {line} ({error}). Look for a stray quotation mark."
        ) from None
    if between:
        sheet.notes.append(f"Blank lines in {path.name} were left out: {between:,}.")


def _text_blocks(rows: Iterator[tuple[int, list[str]]], size: int) -> Iterator[Any]:
    while block := list(itertools.islice(rows, size)):
        lines, cells = zip(*block, strict=True)
        yield pa.record_batch({"line": pa.array(lines), "cells": pa.array(cells, _ROWS)})


def _parquet(path: Path) -> Sheet:
    with _explained(path):
        file = pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
        schema = file.schema_arrow
    index = [n for n in (schema.pandas_metadata or {}).get("index_columns", ()) if type(n) is str]
    header = ["" if name.startswith("__index_level_") else name.strip() for name in schema.names]
    sheet = Sheet(str(path), header, index=index)

    def blocks() -> Iterator[Any]:
        with _explained(path), file:
            for batch in file.iter_batches(sheet.rows_a_block, use_threads=False):
                yield _block(batch.columns)

    sheet.blocks = blocks()
    return sheet


def _frame(frame: Any) -> Sheet:
    counted = frame.index.name is None and np.array_equal(frame.index, np.arange(len(frame)))
    index = [] if counted else ["" if name is None else str(name) for name in frame.index.names]
    header = [*index, *(str(name).strip() for name in frame.columns)]
    sheet = Sheet("The DataFrame", header, index=index)

    def blocks() -> Iterator[Any]:
        for first in range(0, len(frame), sheet.rows_a_block):
            part = frame.iloc[first : first + sheet.rows_a_block]
            levels = map(part.index.get_level_values, range(len(index)))
            yield _block([_arrow(column) for column in (*levels, *(c for _, c in part.items()))])

    sheet.blocks = blocks()
    return sheet


def _arrow(column: Any) -> Any:
    if column.dtype.kind in "biuf" and isinstance(column.dtype, np.dtype):
        return pa.array(column.to_numpy(), from_pandas=True)
    return _spelled(None if gap else v for v, gap in zip(column, column.isna(), strict=True))


def _spelled(values: Iterable[Any]) -> Any:
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _block(columns: Sequence[Any]) -> Any:
    """Spell typed columns out, so that every source is read and written back in one way."""
    count, width = len(columns[0]), len(columns)
    by_column = pa.concat_arrays([_as_text(column).fill_null("") for column in columns])
    by_row = by_column.take(np.arange(count * width).reshape(width, count).T.ravel())
    cells = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, by_row)
    return pa.record_batch({"line": np.zeros(count, np.int64), "cells": cells})


def _as_text(column: Any) -> Any:
    # Arrow writes the shortest text that gives the same float64 back.
    exact = pc.cast(column, pa.float64()) if pa.types.is_floating(column.type) else column
    try:
        return pc.cast(exact, pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # bytes, lists and structs
        return _spelled(column.to_pylist())

"""Tables whose cells have types: Parquet, Feather, workbooks and DataFrames."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from alma.data.table.sheets import HEAD, Block, Row, Sheet, explained, key_of, sheet_of_rows
from alma.errors import AlmaError
from alma.notes import Caution, Note
from alma.text import listed

ARROW_FORMATS = (".parquet", ".pq", ".feather", ".arrow")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_parts(source: Path, parts: Sequence[Path]) -> Sheet:
    """Open one file, or the parts in a folder in the order of the numbers in their names."""

    def in_order(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path.as_posix())

    def partition(part: Path) -> dict[str, str]:
        """Return the columns that folders such as day=3 stand for."""
        folders = (name.partition("=") for name in part.relative_to(source).parts[:-1])
        return {name: unquote(value) for name, is_pair, value in folders if is_pair}

    parts = sorted(parts, key=in_order)
    with _opened(parts[0], 1) as (schema, _):
        names, keys = schema.names, [k for k in partition(parts[0]) if k not in schema.names]
    index = [n for n in (schema.pandas_metadata or {}).get("index_columns", ()) if type(n) is str]
    header = ["" if name.startswith("__index_level_") else name.strip() for name in names + keys]
    typed = [place for place, kind in enumerate(schema.types) if _is_numeric(kind)]
    sheet = Sheet(str(source), header, files=parts, index=index, typed=typed)

    def blocks() -> Iterator[Block]:
        for part in parts:
            with _opened(part, sheet.rows_a_block) as (own, batches):
                if sorted(own.names) != sorted(names):
                    raise AlmaError(
                        f"{part} has the columns {listed(own.names)}, and {parts[0]} has "
                        f"{listed(names)}. Give a folder that holds the parts of one table."
                    )
                for batch in filter(len, batches):
                    stored = batch.columns if own.names == names else batch.select(names).columns
                    constant = [pa.array([partition(part).get(key)] * len(batch)) for key in keys]
                    yield _block([*stored, *constant])

    sheet.blocks = blocks
    return sheet


@contextmanager
def _opened(path: Path, rows: int) -> Iterator[tuple[Any, Iterable[Any]]]:
    """Yield a file's schema, and its batches. Arrow's own reader of folders runs far ahead."""
    with explained(path, ("parquet", "arrow"), pa.ArrowException), path.open("rb") as stream:
        if path.suffix.lower() in (".feather", ".arrow"):
            file = pa.ipc.open_file(stream)
            stored = map(file.get_batch, range(file.num_record_batches))
            yield file.schema, (b[i : i + rows] for b in stored for i in range(0, len(b), rows))
        else:
            file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
            yield file.schema_arrow, file.iter_batches(rows, use_threads=False)


def is_arrow(source: Any) -> bool:
    return isinstance(source, pa.Table)


def open_arrow(table: Any) -> Sheet:
    typed = [place for place, kind in enumerate(table.schema.types) if _is_numeric(kind)]
    sheet = Sheet("The data", list(table.column_names), typed=typed)
    batches = list(filter(len, table.to_batches(sheet.rows_a_block)))
    sheet.blocks = lambda: (_block(batch.columns) for batch in batches)
    return sheet


def open_frame(frame: Any) -> Sheet:
    counted = frame.index.name is None and np.array_equal(frame.index, np.arange(len(frame)))
    index = [] if counted else ["" if name is None else str(name) for name in frame.index.names]
    header = [*index, *(str(name).strip() for name in frame.columns)]
    typed = [place for place, kind in enumerate(frame.dtypes, len(index)) if kind.kind in "biuf"]
    sheet = Sheet("The DataFrame", header, index=index, typed=typed)

    def blocks() -> Iterator[Block]:
        for first in range(0, len(frame), sheet.rows_a_block):
            part = frame.iloc[first : first + sheet.rows_a_block]
            levels = map(part.index.get_level_values, range(len(index)))
            yield _block([_arrow(column) for column in (*levels, *(c for _, c in part.items()))])

    sheet.blocks = blocks
    return sheet


def open_workbook(path: Path, name: str | None, expected: Collection[str]) -> Sheet:
    """Open the worksheet of that `name`, or else the only one that may hold the table."""
    from python_calamine import CalamineError, CalamineWorkbook

    own_kinds = ("zip", *(suffix[1:] for suffix in WORKBOOKS))
    with explained(path, own_kinds, CalamineError), path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
        sheets = {n: book.get_sheet_by_name(n) for n in book.sheet_names if name in (None, n)}
    fits = {n: _fit(sheet.to_python(nrows=HEAD), expected) for n, sheet in sheets.items()}
    best = [n for n, fit in fits.items() if fit == max(fits.values())]
    if len(best) != 1:
        raise AlmaError(
            f"{path} has the worksheets {listed(book.sheet_names, 12)}. Name the one to read, "
            f"as in {path.name}:{(best or book.sheet_names)[0]}."
        )
    chosen = sheets[best[0]]

    def rows() -> Iterator[Row]:
        for line, row in enumerate(chosen.iter_rows() if chosen.height else (), 1):
            # A workbook stores every number as a float, and shows a whole one with no point.
            yield line, [int(c) if isinstance(c, float) and c.is_integer() else c for c in row]

    sheet = sheet_of_rows(path, rows, expected, _stored_numbers)
    others = [other for other in book.sheet_names if other != best[0] and name is None]
    sheet.notes += Note.of(Caution.WORKSHEETS, chosen=best[0]).about(others)
    return sheet


def _fit(head: list[list[Any]], expected: Collection[str]) -> tuple[int, bool]:
    """Return how many of the `expected` names a worksheet has, and whether it has any number."""
    cells = [cell for row in head for cell in row]
    names = {key_of(cell) for cell in cells if isinstance(cell, str)}
    return len(names & set(map(key_of, expected))), any(isinstance(c, float) for c in cells)


def _stored_numbers(rows: Sequence[Sequence[Any]], width: int) -> np.ndarray:
    numbers = [[c if isinstance(c, int | float) else np.nan for c in row[:width]] for row in rows]
    return np.array(numbers, np.float64)


def _is_numeric(kind: Any) -> bool:
    types = pa.types
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_decimal
    return any(test(kind) for test in tests)


def _arrow(column: Any) -> Any:
    if column.dtype.kind in "biuf" and isinstance(column.dtype, np.dtype):
        return pa.array(column.to_numpy(), from_pandas=True)
    values = [None if gap else value for value, gap in zip(column, column.isna(), strict=True)]
    return pa.array(values) if column.dtype.kind in "biuf" else _spelled(values)


def _spelled(values: Iterable[Any]) -> Any:
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _block(columns: Sequence[Any]) -> Block:
    count, width = len(columns[0]), len(columns)
    numbers = np.full((count, width), np.nan)
    for place, column in enumerate(columns):
        if _is_numeric(column.type):
            numbers[:, place] = pc.cast(column, pa.float64(), safe=False).to_numpy(False)
    by_column = pa.concat_arrays([_as_text(column).fill_null("") for column in columns])
    by_row = by_column.take(np.arange(count * width).reshape(width, count).T.ravel())
    cells = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, by_row)
    return Block(cells, numbers=numbers)


def _as_text(column: Any) -> Any:
    """Spell a column out for the attacked table. Arrow's text gives the same float64 back."""
    exact = pc.cast(column, pa.float64()) if pa.types.is_floating(column.type) else column
    try:
        return pc.cast(exact, pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # bytes, lists and structs
        return _spelled(column.to_pylist())

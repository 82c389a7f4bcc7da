"""A table from any source, as a header and blocks of rows."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_high
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from alma.data.table.cells import is_number
from alma.errors import AlmaError, first_line
from alma.file_kinds import require_kind
from alma.notes import Caution, Note
from alma.text import printable

CELLS_A_BLOCK = 2**17
MOST_COLUMNS = 100_000
HEAD = 100
"""The header is looked for in so many rows."""
SAVE_AS = "Save it as CSV, Parquet or .xlsx."

Row = tuple[int, Sequence[Any]]
"""A line's number, and its cells."""


@dataclass(frozen=True)
class Block:
    cells: Any
    """An Arrow list of each row's cells, as text."""
    lines: Sequence[int] | None = None
    """Where each row is in its file."""
    numbers: np.ndarray | None = None
    """Rows × columns: the cells that are stored as numbers, and NaN for the others."""


@dataclass
class Sheet:
    what: str
    header: list[str]
    blocks: Callable[[], Iterator[Block]] = lambda: iter(())
    """Reads the rows from their start."""
    files: Sequence[Path] = ()
    separator: str | None = None
    """Only a text file has one."""
    encoding: str = "utf-8"
    index: Collection[str] = ()
    """The columns that pandas kept as an index."""
    typed: Collection[int] = ()
    """The places of the columns that are stored as numbers throughout."""
    notes: list[Note] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not 0 < len(self.header) <= MOST_COLUMNS:
            raise AlmaError(
                f"{self.what} has {len(self.header):,} columns, and the limits are 1 and "
                f"{MOST_COLUMNS:,}. Give a table with a header, or a wider one as an .npy array."
            )

    @property
    def rows_a_block(self) -> int:
        return max(1, CELLS_A_BLOCK // len(self.header))


def key_of(name: str) -> str:
    """What two spellings of one name share, such as the user's and the one in attacked.csv."""
    plain = re.sub(r"\\[nrt]", " ", printable(normalize("NFKC", name))).lstrip("'")
    return " ".join(plain.split()).casefold()


@contextmanager
def explained(path: Path, own_kinds: Collection[str], *errors: type[Exception]) -> Iterator[None]:
    """Turn a reader's `errors` into a message. `own_kinds` are those that the reader takes."""
    errors = (OSError, EOFError, *errors)
    try:
        yield
    except errors as error:
        require_kind(path, own_kinds, SAVE_AS)
        raise AlmaError(
            f"{path} is truncated or not a readable table ({first_line(error)}). Save it again."
        ) from error


def sheet_of_rows(
    path: Path,
    rows: Callable[[], Iterator[Row]],
    expected: Collection[str],
    numbers: Callable[[Sequence[Sequence[Any]], int], np.ndarray] | None = None,
) -> Sheet:
    """Return the sheet in rows that may begin with a title. Their cells may have types."""
    first = itertools.islice(rows(), HEAD)
    head = [_without_empty_end([str(cell).strip() for cell in row]) for _, row in first]
    top = _header_row(head, {key_of(name) for name in expected})
    if top is None:
        raise AlmaError(
            f"{path} has no header above its numbers, or no rows. "
            "Give it a first line that names each column, and then the rows."
        )
    sheet = Sheet(str(path), head[top], files=[path])
    if title := [" ".join(row) for row in head[:top] if row]:
        sheet.notes.append(Note.of(Caution.TITLE, file=path.name, text=title[0][:60]))

    def blocks() -> Iterator[Block]:
        width = len(sheet.header)
        filled = _filled(itertools.islice(rows(), top + 1, None), sheet)
        while block := list(itertools.islice(filled, sheet.rows_a_block)):
            lines, cells = zip(*block, strict=True)
            texts = [list(map(str, row)) for row in cells] if numbers else cells
            stored = numbers(cells, width) if numbers else None
            yield Block(pa.array(texts, pa.list_(pa.string())), lines, stored)

    sheet.blocks = blocks
    return sheet


def _header_row(head: list[list[str]], expected: set[str]) -> int | None:
    """Return the row with most of the `expected` names, or else the fullest above the numbers."""
    places = [place for place, row in enumerate(head) if row]
    known = [len(expected & set(map(key_of, row))) for row in head] if expected else []
    if any(known):
        return known.index(max(known))
    if not places:
        return None
    figures = {place: list(filter(is_number, head[place])) for place in places}
    usual = median_high(map(len, figures.values()))
    width = median_high(len(head[place]) for place in places)
    above: list[int] = []
    for place in places:
        row = head[place]
        # pandas names columns 0, 1, 2 where nobody else did.
        counted = list(map(str, range(max(len(figures[place]), 2))))
        is_numbered = not above and figures[place] == counted and len(counted) >= usual - 1
        is_setting = row[0].endswith(":")  # such as "Serial:", 12345
        is_data = 2 * len(figures[place]) > usual and 2 * len(row) > width
        if is_data and not (is_numbered or is_setting):
            break
        if not is_setting:
            above.append(place)

    def names(place: int) -> int:
        # The first name may be empty, as that of pandas' index is.
        return min(width, 1 + sum(map(bool, head[place][1:])))

    return max(above, key=names, default=None)


def _filled(rows: Iterable[Row], sheet: Sheet) -> Iterator[Row]:
    """Leave out blank rows, and empty cells beyond the header's last."""
    width, blank, between = len(sheet.header), 0, 0
    for line, row in rows:
        if any(str(cell).strip() for cell in row):
            between = blank
            yield line, row if len(row) == width else _without_empty_end(list(row), width)
        else:
            blank += 1
    if between:
        sheet.notes.append(Note.of(Caution.BLANK_LINES, file=sheet.files[0].name, count=between))


def _without_empty_end(row: list[Any], least: int = 0) -> list[Any]:
    while len(row) > least and not str(row[-1]).strip():
        row.pop()
    return row

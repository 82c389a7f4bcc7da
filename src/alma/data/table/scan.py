"""Read a table once, check its cells, and cut its rows into inputs."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from alma.data.data_options import WINDOW_LAYOUTS, DataOptions
from alma.data.samples import Samples, check_size
from alma.data.table.cells import are_numbers, booleans, complaint, decimal_mark, numbers
from alma.data.table.columns import Columns, read_columns
from alma.data.table.sheets import Block, Sheet
from alma.data.table.table import Table
from alma.data.table.table_sources import open_sheet
from alma.data.temporary_copies import Spool
from alma.errors import AlmaError
from alma.notes import Caution, Conversion, Note
from alma.text import listed


def open_table(source: Any, reading: DataOptions) -> Samples:
    reading.refuse("a table", "size", "channels", "crops", "pixel_range", "sample_rate")
    if reading.layout not in (None, "raw", *(WINDOW_LAYOUTS if reading.window else ())):
        raise AlmaError("A table's --layout is ntc or nct, and needs --window. Omit it.")
    columns = None if reading.columns is None else read_columns(reading.columns, reading.decimal)
    sheet = open_sheet(source, columns.names if columns else ())
    first = next(sheet.blocks(), None)
    if first is None:
        raise AlmaError(f"{sheet.what} has a header and no rows. Give at least one row.")
    columns = columns or _numeric_columns(sheet, first.cells)
    if reading.scaling:
        columns = columns.with_scaling(*reading.scaling)
    scan = _Scan(sheet, columns, reading, first)
    for block, following in itertools.pairwise(itertools.chain(sheet.blocks(), [None])):
        assert block is not None
        scan.add(block, is_last=following is None)
    table = scan.table()
    notes = tuple(dict.fromkeys((*columns.notes, *sheet.notes, *scan.notes(table))))
    samples = Samples(len(table.starts), table.shape, table.read, False, table.name, notes)
    samples = replace(samples, files=[*sheet.files, *columns.files], table=table)
    return with_column_axis(samples, table.column_axis)


def with_column_axis(samples: Samples, axis: int) -> Samples:
    assert samples.table is not None
    table = replace(samples.table, column_axis=axis)
    return replace(samples, shape=table.shape, read=table.read, table=table, limits=table.limits)


def _whole_rows(sheet: Sheet, rows: Any) -> Any:
    return rows.filter(pc.equal(pc.list_value_length(rows), len(sheet.header))).flatten()


def _mostly(cells: Any, marks: np.ndarray, width: int) -> np.ndarray:
    """Tell in which columns at least half of the cells that are not empty are marked."""
    filled = pc.match_substring_regex(cells, r"\S").to_numpy(False).reshape(-1, width).sum(0)
    return 2 * marks.reshape(-1, width).sum(0) >= np.maximum(filled, 1)


def _numeric_columns(sheet: Sheet, rows: Any) -> Columns:
    """Name the columns whose first cells are mostly numbers. Their stray text is then an error."""
    width, cells = len(sheet.header), _whole_rows(sheet, rows)
    numeric = _mostly(cells, are_numbers(cells) | ~np.isnan(booleans(cells)), width)
    names = [
        name
        for name, mostly in zip(sheet.header, numeric, strict=True)
        if mostly and name and name not in sheet.index
    ]
    if not names and len(cells):
        raise AlmaError(
            f"{sheet.what} has no column of plain numbers: its header is {listed(sheet.header)}, "
            f"and a row is {listed(cells[:width].to_pylist(), 8)}. Put commas, semicolons or tabs "
            "between the cells, and no units in them."
        )
    note = Note.of(Caution.NO_COLUMNS, count=len(names), columns=listed(names))
    return Columns.named(names or sheet.header, [note])


def _ends_in_a_total(rows: Any) -> bool:
    """Whether the last row, and no other, is labelled as a spreadsheet's summary."""
    said = pc.match_substring_regex(
        rows.values,
        r"(?i)^\s*((grand )?tota(l|ls|le|al|ux)|sum|summe|gesamt|somme|suma|average)[:\s]*$",
    )
    return said.true_count == said[rows.offsets[-2].as_py() :].true_count > 0


class _Scan:
    """One pass over a sheet. A window never spans a row that could not be read."""

    def __init__(self, sheet: Sheet, columns: Columns, reading: DataOptions, first: Block) -> None:
        self.sheet, self.columns, self.reading = sheet, columns, reading
        self.places, self.window = columns.places_in(sheet), reading.window or 1
        self.spool = Spool(len(self.places))
        self.mark = self._decimal_mark()
        cells = _whole_rows(sheet, first.cells)
        self.worded = _mostly(cells, ~np.isnan(booleans(cells)), len(sheet.header))[self.places]
        """The Boolean columns. In any other, "off" is a sensor that gave no reading."""
        self.starts: list[np.ndarray] = []
        self.count, self.skipped, self.last_bad, self.first_fault = 0, 0, -1, ""

    def add(self, block: Block, is_last: bool) -> None:
        values, first = self._values(block), len(self.spool)
        values[~np.isfinite(self.columns.scaled(values)).all(1)] = np.nan
        if is_last and _ends_in_a_total(block.cells):
            values[-1] = np.nan
        rows, bad = first + np.arange(len(values)), np.isnan(values[:, 0])
        self.spool.append(block.cells, values)
        wanted = (self.reading.limit or np.inf) - self.count
        if not wanted:
            return
        last_bad = np.maximum.accumulate(np.where(bad, rows, self.last_bad))
        ends = rows[~bad & ((rows - last_bad) % self.window == 0)]
        if len(ends) >= wanted:
            ends = ends[: int(wanted)]
            bad &= rows < ends[-1]
        if bad.any() and not self.first_fault:
            self.first_fault = self._fault(block, int(bad.argmax()), first)
            if not self.reading.skip_unreadable:
                raise AlmaError(
                    f"In {self.sheet.what}, {self.first_fault}. Correct it, or leave such rows "
                    "out with --skip-unreadable."
                )
        self.starts.append(ends - self.window + 1)
        self.count, self.skipped = self.count + len(ends), self.skipped + int(bad.sum())
        self.last_bad = int(last_bad[-1])
        check_size(self.sheet.what, self.count or 1, (self.window, len(self.places)))

    def _decimal_mark(self) -> str:
        sheet = self.sheet
        if self.reading.decimal:
            return self.reading.decimal
        if set(self.places) <= set(sheet.typed):
            return "."
        texts = (self._inputs(block)[-1] for block in sheet.blocks())
        return decimal_mark(sheet.what, texts, sheet.separator, None)

    def _inputs(self, block: Block) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return the model's cells where they are stored as numbers, and the rest as text."""
        offsets = block.cells.offsets.to_numpy()
        values = np.full((len(block.cells), len(self.places)), np.nan)
        if block.numbers is not None:
            values = block.numbers[:, self.places]
        is_text = np.isnan(values) & (np.diff(offsets) == len(self.sheet.header))[:, None]
        texts = block.cells.values.take((offsets[:-1, None] + self.places)[is_text])
        return values, is_text, texts

    def _values(self, block: Block) -> np.ndarray:
        values, is_text, texts = self._inputs(block)
        found = numbers(texts, self.mark).copy()
        worded = np.isnan(found) & np.broadcast_to(self.worded, is_text.shape)[is_text]
        found[worded] = booleans(texts.filter(worded))
        values[is_text] = found
        return values

    def _fault(self, block: Block, position: int, first: int) -> str:
        cells = block.cells[position].values
        row = f"row {first + position + 1}"
        if block.lines is not None:
            row += f" (line {block.lines[position]})"
        if len(cells) != len(self.sheet.header):
            return (
                f"{row} has {len(cells)} cells where the header has {len(self.sheet.header)}: "
                f"{listed([cell[:20] for cell in cells.to_pylist()], 6)}"
            )
        inputs = cells.take(self.places)
        usable = np.isfinite(self.columns.scaled(self._values(block)[position]))
        if usable.all():
            return f"{row} is a total of the others"
        column = int(usable.argmin())
        cause = complaint(inputs[column].as_py(), self.mark)
        return f"{row}, column {self.columns.names[column]!r}, {cause}"

    def table(self) -> Table:
        if not self.count and self.skipped == len(self.spool):
            raise AlmaError(
                f"No row of {self.sheet.what} is readable: {self.first_fault}. Correct it."
            )
        if not self.count:
            raise AlmaError(
                f"{self.sheet.what} has {len(self.spool):,} rows, and no {self.window:,} readable "
                "ones in a row. Give more rows, or a smaller --window."
            )
        axis = int(self.reading.window is not None and self.reading.layout != "nct")
        header, starts = tuple(self.sheet.header), np.concatenate(self.starts)
        window, places = self.reading.window, tuple(self.places)
        table = Table(self.columns, header, places, self.spool, starts, window, axis, self.mark)
        form: dict[str, Any] = {
            "separator": self.sheet.separator or ",",
            "encoding": self.sheet.encoding,
        }
        return replace(table, worded=tuple(self.worded.tolist()), **form)

    def notes(self, table: Table) -> list[Note]:
        notes = [Note(Conversion.DECIMAL_COMMAS)] if self.mark == "," else []
        if (self.columns.std != 1).any():
            notes.append(Note(Conversion.SCALED))
        if self.skipped:
            notes.append(
                Note.of(Caution.UNREADABLE_ROWS, count=self.skipped, fault=self.first_fault)
            )
        limited = self.count == self.reading.limit
        seen = int(table.starts[-1]) + self.window if limited else len(self.spool)
        if leftover := seen - self.skipped - self.count * self.window:
            notes.append(Note.of(Caution.LEFTOVER_ROWS, window=self.window, count=leftover))
        return notes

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
from alma.data.table.groups import Groups
from alma.data.table.sheets import Block, Sheet
from alma.data.table.table import Table
from alma.data.table.table_sources import open_sheet
from alma.data.table.windows import NO_GROUP, cut_into_windows, rows_read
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
    groups = Groups(sheet, reading.group)
    columns = columns or _numeric_columns(sheet, first.cells, groups.place)
    if reading.scaling:
        columns = columns.with_scaling(*reading.scaling)
    scan = _Scan(sheet, columns, groups, reading, first)
    for block, following in itertools.pairwise(itertools.chain(sheet.blocks(), [None])):
        assert block is not None
        scan.add(block, is_last=following is None)
    table = scan.table()
    notes = tuple(dict.fromkeys((*columns.notes, *sheet.notes, *scan.notes)))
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


def _numeric_columns(sheet: Sheet, rows: Any, group: int | None) -> Columns:
    """Name the columns whose first cells are mostly numbers. Their stray text is then an error."""
    width, cells = len(sheet.header), _whole_rows(sheet, rows)
    numeric = _mostly(cells, are_numbers(cells) | ~np.isnan(booleans(cells)), width)
    names = [
        name
        for place, name in enumerate(sheet.header)
        if numeric[place] and name and name not in sheet.index and place != group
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

    def __init__(
        self, sheet: Sheet, columns: Columns, groups: Groups, reading: DataOptions, first: Block
    ) -> None:
        self.sheet, self.columns, self.groups, self.reading = sheet, columns, groups, reading
        self.places, self.window = columns.places_in(sheet), reading.window or 1
        self.spool = Spool(len(self.places))
        self.mark = self._decimal_mark()
        cells = _whole_rows(sheet, first.cells)
        self.worded = _mostly(cells, ~np.isnan(booleans(cells)), len(sheet.header))[self.places]
        """The Boolean columns. In any other, "off" is a sensor that gave no reading."""
        self.readable: list[np.ndarray] = []
        self.first_fault: tuple[int, str] | None = None
        """The first row that could not be read, and why."""
        self.notes = [Note(Conversion.DECIMAL_COMMAS)] if self.mark == "," else []
        if (columns.std != 1).any():
            self.notes.append(Note(Conversion.SCALED))

    def add(self, block: Block, is_last: bool) -> None:
        values, first = self._values(block), len(self.spool)
        values[~np.isfinite(self.columns.scaled(values)).all(1)] = np.nan
        if is_last and _ends_in_a_total(block.cells):
            values[-1] = np.nan
        self.spool.append(block.cells, values)
        self.readable.append(~np.isnan(values[:, 0]))
        bad = ~self.readable[-1] & (self.groups.add(block.cells) != NO_GROUP)
        if bad.any() and not self.first_fault:
            position = int(bad.argmax())
            self.first_fault = first + position, self._fault(block, position, first)
            if self.reading.limit is None:  # or else the row may never be used
                self._refuse_the_fault()
        check_size(self.sheet.what, len(self.spool), (self.window, len(self.places)))

    def _refuse_the_fault(self) -> None:
        if self.first_fault and not self.reading.skip_unreadable:
            raise AlmaError(
                f"In {self.sheet.what}, {self.first_fault[1]}. Correct it, or leave such rows "
                "out with --skip-unreadable."
            )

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
        readable, groups = np.concatenate(self.readable), self.groups.of_rows()
        stride, limit = self.reading.stride or 1, self.reading.limit
        order, starts, of_windows = cut_into_windows(readable, groups, self.window, stride)
        is_cut = limit is not None and len(starts) >= limit
        starts, of_windows = starts[:limit], of_windows[:limit]
        seen = int(order[starts + self.window - 1].max()) + 1 if is_cut else len(readable)
        if self.first_fault and self.first_fault[0] < seen:
            self._refuse_the_fault()
        if not len(starts):
            raise self._without_a_window(readable, groups)
        self._note_what_is_left_out(readable[:seen], groups[:seen], starts)
        return Table(
            self.columns,
            tuple(self.sheet.header),
            tuple(self.places),
            self.spool,
            order,
            starts,
            of_windows,
            window=self.reading.window,
            stride=stride,
            column_axis=int(self.reading.window is not None and self.reading.layout != "nct"),
            group_place=self.groups.place,
            group_names=self.groups.names,
            decimal_mark=self.mark,
            separator=self.sheet.separator or ",",
            encoding=self.sheet.encoding,
            worded=tuple(self.worded.tolist()),
        )

    def _without_a_window(self, readable: np.ndarray, groups: np.ndarray) -> AlmaError:
        what = self.sheet.what
        if (groups == NO_GROUP).all():
            return AlmaError(
                f"In {what}, the column of --group is empty. Name each row's incident."
            )
        if self.first_fault and not readable.any():
            return AlmaError(f"No row of {what} is readable: {self.first_fault[1]}. Correct it.")
        where = "in a row" if self.groups.place is None else "in a row in one group"
        return AlmaError(
            f"{what} has {len(readable):,} rows, and no {self.window:,} readable ones {where}. "
            "Give more rows, or a smaller --window."
        )

    def _note_what_is_left_out(
        self, readable: np.ndarray, groups: np.ndarray, starts: np.ndarray
    ) -> None:
        named = groups != NO_GROUP
        if self.first_fault and (skipped := int((named & ~readable).sum())):
            fault = self.first_fault[1]
            self.notes.append(Note.of(Caution.UNREADABLE_ROWS, count=skipped, fault=fault))
        if not named.all():
            self.notes.append(Note.of(Caution.ROWS_WITHOUT_GROUP, count=int((~named).sum())))
        if (leftover := int((named & readable).sum()) - rows_read(starts, self.window)) > 0:
            self.notes.append(Note.of(Caution.LEFTOVER_ROWS, window=self.window, count=leftover))
        stretches = groups[np.diff(groups, prepend=NO_GROUP) != 0]
        split = np.flatnonzero(np.bincount(stretches[stretches != NO_GROUP]) > 1)
        names = self.groups.names
        self.notes += Note(Caution.SPLIT_GROUPS).about(names[number] for number in split)

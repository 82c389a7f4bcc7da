"""Number the rows of a table by the column that names their incident."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from alma.data.table.sheets import Sheet, key_of
from alma.data.table.windows import NO_GROUP
from alma.errors import AlmaError
from alma.text import listed


class Groups:
    """In the order in which they first appear. With no `column`, all rows are of one group."""

    def __init__(self, sheet: Sheet, column: str | None) -> None:
        self.place = None if column is None else _place_of(sheet, str(column))
        self._width = len(sheet.header)
        self._numbers: dict[str, int] = {}
        self._blocks: list[np.ndarray] = []

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._numbers)

    def add(self, rows: Any) -> np.ndarray:
        """Take an Arrow list of each row's cells, and return their groups."""
        found = np.zeros(len(rows), np.int32) if self.place is None else self._read(rows)
        self._blocks.append(found)
        return found

    def of_rows(self) -> np.ndarray:
        return np.concatenate(self._blocks)

    def _read(self, rows: Any) -> np.ndarray:
        offsets = rows.offsets.to_numpy()
        is_whole = np.diff(offsets) == self._width
        cells = rows.values.take(offsets[:-1][is_whole] + self.place)
        coded = pc.utf8_trim_whitespace(cells).fill_null("").dictionary_encode()
        numbers = np.array([self._number(name) for name in coded.dictionary.to_pylist()], np.int32)
        # A broken row belongs with the one before it, whose windows it then interrupts.
        before = self._blocks[-1][-1:] if self._blocks else np.array([NO_GROUP], np.int32)
        return np.concatenate([before, numbers[coded.indices.to_numpy()]])[np.cumsum(is_whole)]

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers)) if name else NO_GROUP


def _place_of(sheet: Sheet, column: str) -> int:
    alike = [place for place, name in enumerate(sheet.header) if key_of(name) == key_of(column)]
    if not alike:
        raise AlmaError(
            f"{sheet.what} has no column {column!r}, which --group names. Its header has "
            f"{listed(sheet.header)}. Make the names agree."
        )
    return next((place for place in alike if sheet.header[place] == column), alike[0])

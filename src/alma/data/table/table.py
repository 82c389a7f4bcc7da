"""What ties a model's inputs to the rows and columns of the table that they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.data.table.columns import Columns
from alma.data.temporary_copies import Spool


@dataclass(frozen=True, eq=False)
class Table:
    columns: Columns
    header: tuple[str, ...]
    places: tuple[int, ...]
    """Where each of the model's columns is in the header."""
    spool: Spool
    starts: np.ndarray
    """The first row of each input, counted from 0."""
    window: int | None = None
    column_axis: int = 0
    """The axis of one input along which the columns lie."""
    decimal_mark: str = "."
    separator: str = ","
    encoding: str = "utf-8"
    """With the two before it, how the attacked table is to be written."""
    worded: tuple[bool, ...] = ()
    """For each of the model's columns, whether it holds words such as on and off."""
    mend: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """From clean and attacked rows to ones that keep the threat's constraints as written."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns.names

    @property
    def mean(self) -> Tensor:
        return torch.tensor(self.columns.mean)

    @property
    def std(self) -> Tensor:
        return torch.tensor(self.columns.std)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.window is None:
            return (len(self.names),)
        return (self.window, len(self.names))[:: 1 if self.column_axis else -1]

    @property
    def limits(self) -> dict[str, Any]:
        """The threat's keywords that the columns set: float64, in the model's units."""
        shape = [size if axis == self.column_axis else 1 for axis, size in enumerate(self.shape)]

        def shaped(values: Any) -> Any:
            if isinstance(values, tuple):  # names, which have no shape
                return values
            return torch.tensor(values).view(shape) if values.ndim == 1 else (*map(shaped, values),)

        return {name: shaped(values) for name, values in self.columns.limits().items()}

    @property
    def label_names(self) -> tuple[str, ...]:
        return tuple(self.header[place] for place in self._label_places())

    def labels(self, indices: Sequence[int]) -> list[list[str]]:
        """Return the other cells of each input's row, or of a window's first row."""
        places, rows = self._label_places(), self.rows_of(indices)[:, 0]
        if not places or not len(rows):
            return [[] for _ in rows]
        order = rows.argsort()  # so that each block is unpacked once
        found = list(self.spool.cells(rows[order], places))
        return [found[position] for position in order.argsort()]

    def _label_places(self) -> list[int]:
        return sorted(set(range(len(self.header))) - set(self.places))

    def rows_of(self, indices: Sequence[int]) -> np.ndarray:
        """Return the table's rows that make each input, as inputs × time."""
        return self.starts[np.asarray(indices, np.int64), None] + np.arange(self.window or 1)

    def name(self, index: int) -> str:
        first, window = int(self.starts[index]) + 1, self.window or 1
        return f"row {first}" if window == 1 else f"rows {first}-{first + window - 1}"

    def read(self, indices: Sequence[int]) -> Tensor:
        return self._as_inputs(self.spool.values(self.rows_of(indices)))

    def _as_inputs(self, values: np.ndarray) -> Tensor:
        inputs = torch.from_numpy(self.columns.scaled(values))
        return (inputs if self.column_axis else inputs.mT).reshape(-1, *self.shape).contiguous()

    def subset(self, indices: Sequence[int]) -> "Table":
        return replace(self, starts=self.starts[np.asarray(indices, np.int64)])

    def in_file_units(self, indices: Sequence[int], attacked: Tensor) -> np.ndarray:
        """Return the plainest numbers that scale to `attacked`, as inputs × time × columns."""
        columns, clean = self.columns, self.spool.values(self.rows_of(indices))
        given = attacked.detach().cpu().float()
        wanted = (given.mT if self.window and not self.column_axis else given).numpy()
        wanted, start = wanted.reshape(clean.shape), columns.scaled(clean)
        exact = wanted * columns.std + columns.mean

        def gives_wanted(values: np.ndarray) -> np.ndarray:
            return columns.scaled(values) == wanted

        found = _shortest(exact, gives_wanted)
        inside = found.clip(np.minimum(columns.low, clean), np.maximum(columns.high, clean))
        found = np.where(gives_wanted(inside), inside, found)
        if columns.increment.any():
            step = np.where(columns.increment > 0, columns.increment, np.nan)
            change = np.round((exact - clean) / step) * step
            noise = 4 * np.spacing(abs(clean) + abs(change))
            whole = _shortest(clean + change, lambda values: abs(values - clean - change) <= noise)
            # A sum of float32 increments misses the float32 nearest to its true value by a little.
            near = abs(columns.scaled(whole) - wanted) <= 4 * np.spacing(abs(start) + abs(wanted))
            found = np.where(near, whole, found)
        found = np.where(wanted == start, clean, found + 0.0)
        return found if self.mend is None else self.mend(clean, found)


def _shortest(values: np.ndarray, will_do: Any) -> np.ndarray:
    """Round each value to the fewest decimals that will do."""
    found, pending = values.copy(), np.isfinite(values)
    for decimals in range(18):
        rounded = values.round(decimals)
        done = pending & will_do(rounded)
        np.copyto(found, rounded, where=done)
        pending &= ~done
        if not pending.any():
            break
    return found

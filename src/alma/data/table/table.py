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
    order: np.ndarray
    starts: np.ndarray
    groups: np.ndarray
    """These three are as in `windows.Windows`. Rows are counted from 0."""
    window: int | None = None
    stride: int = 1
    column_axis: int = 0
    """The axis of one input along which the columns lie."""
    group_place: int | None = None
    group_names: tuple[str, ...] = ()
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
        return tuple(self.header[place] for place in self.label_places())

    def labels(self, indices: Sequence[int]) -> list[list[str]]:
        """Return the other cells of each input's row, or of a window's first row."""
        return self.cells(self.first_rows(indices), self.label_places())

    def cells(self, rows: np.ndarray, places: list[int]) -> list[list[str]]:
        if not places or not len(rows):
            return [[] for _ in rows]
        order = rows.argsort()  # so that each block is unpacked once
        found = list(self.spool.cells(rows[order], places))
        return [found[position] for position in order.argsort()]

    def label_places(self) -> list[int]:
        return sorted(set(range(len(self.header))) - set(self.places))

    def rows_of(self, indices: Sequence[int]) -> np.ndarray:
        """Return the table's rows that make each input, as inputs × time."""
        starts = self.starts[np.asarray(indices, np.int64), None]
        return self.order[starts + np.arange(self.window or 1)]

    def first_rows(self, indices: Sequence[int]) -> np.ndarray:
        return self.order[self.starts[np.asarray(indices, np.int64)]]

    def name(self, index: int) -> str:
        first, last = (self.rows_of([index])[0, [0, -1]] + 1).tolist()
        return f"row {first}" if first == last else f"rows {first}-{last}"

    def read(self, indices: Sequence[int]) -> Tensor:
        inputs = self.scaled(self.rows_of(indices))
        return (inputs.mT if self.has_time_last else inputs).reshape(-1, *self.shape).contiguous()

    def scaled(self, rows: np.ndarray) -> Tensor:
        """Return some rows of the table in the model's units, with the columns last."""
        return torch.from_numpy(self.columns.scaled(self.spool.values(rows)))

    @property
    def has_time_last(self) -> bool:
        return self.window is not None and not self.column_axis

    def subset(self, indices: Sequence[int]) -> "Table":
        chosen = np.asarray(indices, np.int64)
        return replace(self, starts=self.starts[chosen], groups=self.groups[chosen])

    def in_file_units(self, indices: Sequence[int], attacked: Tensor) -> np.ndarray:
        """Return the plainest numbers that scale to `attacked`, as inputs × time × columns."""
        columns, clean = self.columns, self.spool.values(self.rows_of(indices))
        given = attacked.detach().cpu().float()
        wanted = (given.mT if self.has_time_last else given).numpy()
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

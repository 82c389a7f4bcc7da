"""A table whose inputs are incidents: stretches of rows, each read by many windows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from torch import Tensor

from alma.data.samples import Samples
from alma.data.table.table import Table


@dataclass(frozen=True, eq=False, kw_only=True)
class IncidentTable(Table):
    """`starts` are still those of the windows. An index names an incident."""

    own: np.ndarray
    """Incidents × 2: the first and the last window whose rows the attacker may change."""
    watched: np.ndarray
    """Likewise for the windows that decide whether it raises an alarm. They include the `own`."""

    def places_of(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where in `order` the rows of some spans of windows begin, and where they end."""
        return self.starts[spans[:, 0]], self.starts[spans[:, 1]] + (self.window or 1)

    def rows_of(self, indices: Sequence[int]) -> np.ndarray:
        first, end = self.places_of(self.own[np.asarray(indices, np.int64)])
        return self.order[first[:, None] + np.arange((end - first)[0])]

    def first_rows(self, indices: Sequence[int]) -> np.ndarray:
        return self.order[self.starts[self.own[np.asarray(indices, np.int64), 0]]]

    def name(self, index: int) -> str:
        if self.group_place is None:
            return super().name(index)
        group = self.group_names[self.groups[self.own[index, 0]]]
        return f"{self.header[self.group_place]} {group}"

    def read(self, indices: Sequence[int]) -> Tensor:
        rows = self.scaled(self.rows_of(indices))
        return (rows.mT if self.has_time_last else rows).contiguous()

    def digest(self) -> bytes:
        """Identify how the table is cut, and all its rows, since those around an incident count."""
        digest = hashlib.sha256(repr((self.window, self.has_time_last)).encode())
        for part in (self.starts, self.own, self.watched):
            digest.update(part.astype(np.int64).tobytes())
        size = max(2**20 // len(self.names), 1)
        for first in range(0, len(self.order), size):
            digest.update(self.scaled(self.order[first : first + size]).numpy().tobytes())
        return digest.digest()

    def subset(self, indices: Sequence[int]) -> "IncidentTable":
        chosen = np.asarray(indices, np.int64)
        return replace(self, own=self.own[chosen], watched=self.watched[chosen])


def as_incidents(windows: Samples, own: np.ndarray, watched: np.ndarray) -> Samples:
    assert windows.table is not None
    parts = {field.name: getattr(windows.table, field.name) for field in fields(Table)}
    parts["column_axis"] = int(not windows.table.has_time_last)
    table = IncidentTable(**parts, own=own, watched=watched)
    first, end = table.places_of(own)
    width, lengths = len(table.names), np.unique(end - first).tolist()
    by_length = {n: (width, n) if table.has_time_last else (n, width) for n in lengths}
    sizes = [by_length[length] for length in (end - first).tolist()]
    return replace(
        windows,
        count=len(own),
        shape=sizes[0],
        sizes=sizes if len(by_length) > 1 else (),
        read=table.read,
        name=table.name,
        table=table,
        windows=windows,
    )

"""A table's copy in temporary files, from which any few rows can be read."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa


def scratch_file(owner: object) -> IO[bytes]:
    """Return a temporary file that lives as long as `owner`."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class Spool:
    """Every row as text, and its inputs as float64. Reads map afresh, so no pages pile up."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.firsts = [0]
        """The first row of each block, and then the number of rows."""
        self._offsets = [0]
        self._text, self._values = scratch_file(self), scratch_file(self)
        self._last: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return self.firsts[-1]

    def append(self, cells: Any, values: np.ndarray) -> None:
        batch, packed = pa.record_batch({"cells": cells}), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(packed, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        self._offsets.append(self._offsets[-1] + self._text.write(packed.getvalue()))
        self.firsts.append(len(self) + len(cells))
        self._values.write(values.tobytes())
        self._text.flush()
        self._values.flush()

    def values(self, rows: Any) -> np.ndarray:
        """Return the inputs in the file's units. A row that was not read is all NaN."""
        return np.array(np.memmap(self._values, np.float64, "r", 0, (len(self), self.width))[rows])

    def block(self, number: int) -> Any:
        """Return one block's rows, as an Arrow list of lists of text."""
        if self._last[0] != number:
            start, end = self._offsets[number : number + 2]
            packed = np.memmap(self._text, np.uint8, "r", start, (end - start,)).tobytes()
            self._last = number, pa.ipc.open_stream(packed).read_next_batch()["cells"]
        return self._last[1]

    def cells(self, rows: np.ndarray, places: list[int]) -> Iterator[list[str]]:
        """Yield some cells of each of these rows, which must be whole."""
        numbers = np.searchsorted(self.firsts, rows, "right") - 1
        cuts = np.flatnonzero(np.diff(numbers)) + 1
        for part, (number, *_) in zip(np.split(rows, cuts), np.split(numbers, cuts), strict=True):
            block = self.block(number)
            starts = block.offsets.to_numpy()[part - self.firsts[number]]
            found = block.values.take((starts[:, None] + places).ravel()).to_pylist()
            yield from (found[i : i + len(places)] for i in range(0, len(found), len(places)))

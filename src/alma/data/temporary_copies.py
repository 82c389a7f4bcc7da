"""Copies of the data in temporary files, from which any few rows can be read."""

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa


def scratch_file(owner: object) -> IO[bytes]:
    """Return a temporary file that lives as long as `owner`."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class StoredArrays:
    """Arrays of any shapes, all in the first one's type."""

    def __init__(self) -> None:
        self.shapes: list[tuple[int, ...]] = []
        self._offsets, self._dtype, self._file = [0], np.dtype(np.float32), scratch_file(self)

    def __len__(self) -> int:
        return len(self.shapes)

    def append(self, array: np.ndarray) -> None:
        self._dtype = self._dtype if self.shapes else array.dtype
        alike = self.shapes and self.shapes[-1] == array.shape
        self.shapes.append(self.shapes[-1] if alike else array.shape)
        self._offsets.append(self._offsets[-1] + math.prod(array.shape))
        self._file.write(array.astype(self._dtype, copy=False).tobytes())

    def stacked(self, indices: Sequence[int]) -> np.ndarray:
        """Return some arrays of one shape."""
        self._file.flush()
        flat = np.asarray(np.memmap(self._file, self._dtype, "r"))
        parts = [flat[self._offsets[index] : self._offsets[index + 1]] for index in indices]
        return np.stack(parts).reshape(-1, *self.shapes[indices[0]])


class Spool:
    """A table as text, and its inputs as float64. Reads map afresh, so no pages pile up."""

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

"""PyTorch's `Dataset` and `DataLoader`, and plain lists."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from alma.data.arrays import as_rows, guess_layout, open_rows
from alma.data.samples import Reading, Samples, check_size
from alma.errors import AlmaError

_INPUT_KEYS = ("image", "images", "img", "pixel_values", "x", "input", "inputs", "data")


def open_dataset(source: Any, reading: Reading) -> Samples:
    """Read the source once into a temporary file.

    Shuffling and random augmentation would otherwise give other images at each reading.
    """
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the samples)
    first, count, is_tensor = None, 0, True
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(reading.seed)
        for item in itertools.islice(_items(source), reading.limit):
            row = as_rows(item, reading.bounded).cpu().numpy()
            if first is None:
                first, is_tensor = row, isinstance(item, Tensor)
            if row.shape != first.shape:
                raise AlmaError(
                    f"Item {count} of the data has shape {row.shape}, and item 0 has "
                    f"{first.shape}. Resize them to one shape."
                )
            spool.write(row.astype(first.dtype).tobytes())
            count += 1
    spool.flush()
    check_size("The data", count, () if first is None else first.shape)
    assert first is not None
    dtype, shape = first.dtype, (count, *first.shape)

    def rows(indices: Sequence[int]) -> Any:
        return np.memmap(spool, dtype, "r", 0, shape)[list(indices)]

    # The count says nothing about the layout here: the first axis is known to be the items.
    layout = guess_layout("The data", (max(count, 5), *first.shape), reading, is_tensor)
    return open_rows("the data", count, rows, layout, reading)


def _items(source: Any) -> Iterator[Any]:
    if isinstance(source, DataLoader) and source.batch_sampler is not None:
        return itertools.chain.from_iterable(map(_input_of, source))
    if isinstance(source, DataLoader | IterableDataset) or not hasattr(source, "__getitem__"):
        if not isinstance(source, Iterable):
            raise AlmaError(
                f"The data is a {type(source).__name__}. "
                "Give a tensor, an array, a path, a Dataset or a DataLoader."
            )
        return map(_input_of, source)
    return (_input_of(source[index]) for index in range(len(source)))


def _input_of(item: Any) -> Any:
    """Take the input from an item that may also carry a label or a name."""
    if isinstance(item, Mapping):
        arrays = {k: v for k, v in item.items() if isinstance(v, Tensor | np.ndarray | Image.Image)}
        usual = [key for key in _INPUT_KEYS if key in arrays]
        if not usual and len(arrays) != 1:
            raise AlmaError(
                f"The data yields dictionaries with the keys {', '.join(map(str, item))}. "
                'Put the input under "image" or "x".'
            )
        return arrays[usual[0] if usual else next(iter(arrays))]
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        return _input_of(item[0])
    return item

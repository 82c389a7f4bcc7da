"""PyTorch's `Dataset` and `DataLoader`, and plain lists."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from alma.data.array.arrays import as_rows, channels_first, guess_layout, open_rows
from alma.data.data_options import DataOptions
from alma.data.image.pictures import as_samples
from alma.data.image.pixels import as_tensor, from_pillow
from alma.data.samples import Samples, check_range, check_size
from alma.data.temporary_copies import StoredArrays
from alma.errors import AlmaError
from alma.notes import NotesByName

_INPUT_KEYS = ("image", "images", "img", "pixel_values", "x", "input", "inputs", "data")


def open_dataset(source: Any, reading: DataOptions) -> Samples:
    """Read the source once into a temporary file.

    Shuffling and random augmentation would otherwise give other images at each reading.
    """
    spool, rgba, first, remarks = StoredArrays(), StoredArrays(), None, NotesByName()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(reading.seed)
        for number, item in enumerate(itertools.islice(_items(source), reading.limit)):
            first = item if first is None else first
            if not _is_picture(first, reading):
                spool.append(as_rows(_true_colours(item), reading.bounded).cpu().numpy())
                continue
            what = f"Item {number} of the data"
            if not isinstance(item, Image.Image):
                raise AlmaError(f"{what} is no Pillow image, as item 0 is. Give one kind of item.")
            with remarks.skipping(f"item {number}", reading.skip_unreadable):
                picture = from_pillow(item, what, reading.pixel_range)
                remarks.add(f"item {number}", picture.notes)
                spool.append(picture.pixels.numpy())
                if item.mode == "RGBA" and len(rgba) + 1 == len(spool):
                    rgba.append(as_tensor(item).numpy())
    check_size("The data", len(spool), spool.shapes[0] if spool else ())
    if _is_picture(first, reading):
        samples = _pictures(spool, "nchw", reading)
        whole = _pictures(rgba, "nchw", reading) if len(rgba) == len(spool) else None
        return replace(samples, notes=(*samples.notes, *remarks.notes()), with_alpha=whole)
    # The count says nothing about the layout here: the first axis is known to be the items.
    shape = (max(len(spool), 5), *spool.shapes[0])
    if len(set(spool.shapes)) == 1:
        layout = guess_layout("The data", shape, reading, isinstance(first, Tensor))
        return open_rows("the data", len(spool), spool.stacked, layout, reading)
    layout = "raw"
    if (reading.size or reading.mixed_sizes) and len(set(map(len, spool.shapes))) == 1:
        layout = guess_layout("The data", shape, reading, isinstance(first, Tensor))
    return replace(_pictures(spool, layout, reading), decoded=False)


def _is_picture(item: Any, reading: DataOptions) -> bool:
    """A model of raw numbers gets a Pillow image's stored values, as it would an array's."""
    return isinstance(item, Image.Image) and reading.bounded and reading.layout != "raw"


def _true_colours(item: Any) -> Any:
    coded = isinstance(item, Image.Image) and item.mode in ("P", "PA", "CMYK", "YCbCr", "HSV")
    return item.convert("RGB") if coded else item


def _pictures(spool: StoredArrays, layout: str, reading: DataOptions) -> Samples:
    """Return items that may differ in size, or say how they differ if they are no pictures."""
    reading.refuse("data that is not picture files", "crops")
    empty = {shape: torch.empty(1, *shape, device="meta") for shape in set(spool.shapes)}
    shapes = {shape: tuple(channels_first(e, layout).shape[1:]) for shape, e in empty.items()}
    depths = {shape[:1] for shape in shapes.values()}
    if layout not in ("nchw", "nhwc", "nhw") or (len(depths) > 1 and depths != {(1,), (3,)}):
        other = next(i for i, shape in enumerate(spool.shapes) if shape != spool.shapes[0])
        raise AlmaError(
            f"Item {other} of the data has shape {spool.shapes[other]}, and item 0 has "
            f"{spool.shapes[0]}. Resize them to one shape."
        )

    def load(index: int) -> Tensor:
        picture = channels_first(torch.from_numpy(spool.stacked([index])), layout)
        if reading.bounded:
            check_range(picture)  # resizing could blur a stray value into range
        return picture

    return as_samples([shapes[shape] for shape in spool.shapes], load, str, reading)


def _items(source: Any) -> Iterator[Any]:
    if isinstance(source, Image.Image):
        return iter([source])
    if isinstance(source, DataLoader) and source.batch_sampler is not None:
        if not _stacks(source):
            return (_input_of(source.dataset[i]) for batch in source.batch_sampler for i in batch)
        return itertools.chain.from_iterable(map(_input_of, source))
    if isinstance(source, DataLoader | IterableDataset) or not hasattr(source, "__getitem__"):
        if not isinstance(source, Iterable):
            raise AlmaError(
                f"The data is a {type(source).__name__}. "
                "Give a tensor, an array, a path, a Dataset or a DataLoader."
            )
        return map(_input_of, source)
    return (_input_of(source[index]) for index in range(len(source)))


def _stacks(loader: DataLoader[Any]) -> bool:
    """Whether a batch holds one array. For unequal pictures, a `collate_fn` leaves them a list."""
    if loader.collate_fn is default_collate or isinstance(loader.dataset, IterableDataset):
        return True
    with torch.random.fork_rng(devices=[]):
        items = [loader.dataset[index] for index in next(iter(loader.batch_sampler or ()), ())]
        batch = loader.collate_fn(items) if items else None
    return not items or batch is items[0] or _input_of(batch) is not _input_of(items[0])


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

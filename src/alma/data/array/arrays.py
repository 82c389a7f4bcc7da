"""Arrays and tensors: their layout, their scale, and rows from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.data.data_options import OWN, WINDOW_LAYOUTS, DataOptions
from alma.data.samples import Samples, check_range, check_size, fit, fitting_note
from alma.errors import AlmaError
from alma.notes import Conversion, Note

_CHANNEL_COUNTS = (1, 3, 4)


def as_rows(values: Any, bounded: bool) -> Tensor:
    """Return a floating-point copy. Pixels of 8 and 16 bits are scaled to [0, 1]."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise AlmaError(f"The data holds values of type {array.dtype}. Give plain numbers.")
        values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if values.is_complex():
        raise AlmaError("The data is complex. Give its real and imaginary parts as two channels.")
    full_scale = {torch.uint8: 255, torch.uint16: 65535}.get(values.dtype, 1) if bounded else 1
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    return (values.detach().to(dtype) / full_scale).contiguous()


def guess_layout(what: str, shape: Sequence[int], reading: DataOptions, is_tensor: bool) -> str:
    """Name the axes. A tensor follows PyTorch's convention, and needs no guess."""
    if reading.layout is not None:
        if reading.layout != "raw" and len(reading.layout) != len(shape):
            raise AlmaError(
                f"{what} has shape {tuple(shape)}, which is not {reading.layout}. "
                f"Give a --layout of {len(shape)} letters, or raw."
            )
        return "raw" if reading.layout in WINDOW_LAYOUTS else reading.layout
    if len(shape) < 2:
        raise AlmaError(
            f"{what} has shape {tuple(shape)}. Give one row per example, such as N × D."
        )
    if is_tensor or not reading.bounded or len(shape) not in (3, 4):
        return "nchw" if len(shape) == 4 else "raw"
    first, last = shape[-3] in _CHANNEL_COUNTS, shape[-1] in _CHANNEL_COUNTS
    if len(shape) == 4 and not (first and last):
        return "nhwc" if last else "nchw"
    if len(shape) == 3 and shape[0] != 3 and not last:
        return "raw" if shape[1] in _CHANNEL_COUNTS else "nhw"
    options = "nchw or nhwc" if len(shape) == 4 else f"nhw, {'hwc' if last else 'chw'} or raw"
    raise AlmaError(
        f"{what} has shape {tuple(shape)}, so it is unclear which axis holds the channels. "
        f"Say so with --layout {options}."
    )


def open_array(
    what: str, array: Callable[[], Any], reading: DataOptions, name: Callable[[int], str] = str
) -> Samples:
    """`array` is called for every read, so that a mapped file's pages do not pile up in memory."""
    whole = array()
    layout = guess_layout(what, whole.shape, reading, isinstance(whole, Tensor))
    single = layout in ("chw", "hwc", "hw")
    count = 1 if single else len(whole)
    check_size(what, min(count, reading.limit or count), whole.shape[0 if single else 1 :])

    def rows(indices: Sequence[int]) -> Any:
        return array()[None][[0] * len(indices)] if single else array()[list(indices)]

    return open_rows(what, count, rows, "n" + layout if single else layout, reading, name)


def open_rows(
    what: str,
    count: int,
    rows: Callable[[Sequence[int]], Any],
    layout: str,
    reading: DataOptions,
    name: Callable[[int], str] = str,
) -> Samples:
    if reading.crops:
        raise AlmaError(
            f"Random crops are cut from picture files, and {what} is not. Omit --crops."
        )
    reading.refuse(what, "pixel_range")
    size = reading.sides
    check_size("The size", 1, (3, *(size or ())))
    if reading.size and layout == "raw":
        raise AlmaError(f"{what} does not hold pictures, so it cannot be resized. Omit --size.")

    def arranged(indices: Sequence[int]) -> Tensor:
        return channels_first(as_rows(rows(indices), reading.bounded), layout)

    def read(indices: Sequence[int]) -> Tensor:
        values = arranged(indices)
        if size and reading.bounded:
            check_range(values)  # resizing could blur a stray value into range
        return fit(values, size) if size else values

    first = arranged([0])
    notes = [Note.of(Conversion.LAYOUT, layout=layout.upper())] if layout in ("nhwc", "nhw") else []
    shape = tuple(first.shape[1:])
    shorter = min(shape[1:]) if size else None
    if size and size != shape[1:]:
        notes.append(fitting_note(size, [shape[1:]]))
        shape = (shape[0], *size)
    count = min(count, reading.limit or count)
    samples = Samples(count, shape, read, reading.bounded, name, tuple(notes), first.device)
    return replace(samples, own_size=reading.size == OWN, shorter_side=shorter)


def channels_first(values: Tensor, layout: str) -> Tensor:
    if layout == "nhwc":
        return values.permute(0, 3, 1, 2).contiguous()
    return values[:, None] if layout == "nhw" else values

"""Pooling, with any padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from alma.deployed.onnx.operators.shapes import padded
from alma.deployed.onnx.operators.windows import Windows, windows_of
from alma.deployed.onnx.tensors import Unsupported

_MAXIMA = {3: functional.max_pool1d, 4: functional.max_pool2d, 5: functional.max_pool3d}
_MEANS = {3: functional.avg_pool1d, 4: functional.avg_pool2d, 5: functional.avg_pool3d}


def _overhang(sides: Sequence[int], windows: Windows, ceil_mode: int) -> list[int]:
    """Return how far each axis's last window reaches past the padding."""
    found = [0] * len(sides)
    for axis, side in enumerate(sides if ceil_mode else ()):
        stride = windows.strides[axis]
        room = windows.before[axis] + side + windows.after[axis] - windows.spans[axis]
        last_start = math.ceil(room / stride) * stride
        if last_start < windows.before[axis] + side:  # no window starts in the padding
            found[axis] = last_start - room
    return found


def _all_after(sides: Sequence[int], windows: Windows, ceil_mode: int) -> list[int]:
    overhang = _overhang(sides, windows, ceil_mode)
    return [width + more for width, more in zip(windows.after, overhang, strict=True)]


def max_pool(
    x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, outputs: int, **placing: Any
) -> Tensor | tuple[Tensor, Tensor]:
    windows = windows_of(x.shape[2:], **placing)
    after = _all_after(x.shape[2:], windows, ceil_mode)
    if not x.is_floating_point():
        x = x.float()
    whole = padded(x, windows.before, after, -math.inf)
    pool: Any = _MAXIMA[x.ndim]
    settings = (windows.kernel, windows.strides, 0, windows.dilations)
    if outputs == 1:
        return pool(whole, *settings)
    if storage_order:
        raise Unsupported("indices in column-major order")
    maxima, chosen = pool(whole, *settings, return_indices=True)
    # PyTorch counts places within one padded plane, and ONNX within the whole tensor.
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    places = padded(places, windows.before, after).flatten(2)
    return maxima, places.gather(2, chosen.flatten(2)).reshape(chosen.shape)


def _means(x: Tensor, windows: Windows) -> Tensor:
    if set(windows.dilations) == {1}:
        return _MEANS[x.ndim](x, windows.kernel, windows.strides)
    for axis, span in enumerate(windows.spans):
        spread = x.unfold(2 + axis, span, windows.strides[axis])
        x = spread[..., :: windows.dilations[axis]].mean(-1)
    return x


def average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **placing: Any
) -> Tensor:
    sides = x.shape[2:]
    windows = windows_of(sides, **placing)
    after = _all_after(sides, windows, ceil_mode)
    means = _means(padded(x, windows.before, after), windows)
    if not any(windows.before) and not any(after):
        return means
    counted = torch.ones((1, 1, *sides), dtype=x.dtype, device=x.device)
    counted = padded(counted, windows.before, windows.after, count_include_pad)
    counted = padded(counted, [0] * len(sides), _overhang(sides, windows, ceil_mode))
    return means / _means(counted, windows)


def lp_pool(x: Tensor, *, p: float = 2, ceil_mode: int = 0, **placing: Any) -> Tensor:
    windows = windows_of(x.shape[2:], **placing)
    x = padded(x, windows.before, _all_after(x.shape[2:], windows, ceil_mode))
    for axis, span in enumerate(windows.spans):
        spread = x.unfold(2 + axis, span, windows.strides[axis])
        x = torch.linalg.vector_norm(spread[..., :: windows.dilations[axis]], p, -1)
    return x


def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": average_pool,
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": global_max_pool,
    "LpPool": lp_pool,
    "MaxPool": max_pool,
}

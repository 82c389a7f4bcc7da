"""Operators that rearrange, repeat or pad values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from alma.deployed.onnx.tensors import Unsupported, require_room


def single(value: Any) -> Any:
    """Exporters write a scalar either bare or as a list of one."""
    if isinstance(value, list):
        return value[0]
    return value


def identity(x: Tensor) -> Tensor:
    return x


def dropout(
    x: Tensor,
    ratio: float = 0.5,
    training_mode: bool = False,
    *,
    seed: int = 0,
    is_test: int = 1,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    if training_mode and ratio:
        raise Unsupported("dropout in training mode")
    if outputs == 1:
        return x
    return x, torch.ones_like(x, dtype=torch.bool)


def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        shape = [side or x.shape[axis] for axis, side in enumerate(shape)]
    return x.reshape(shape)


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes:
        return x.squeeze()
    return x.squeeze(axes)


def unsqueeze(x: Tensor, axes: int | list[int]) -> Tensor:
    if isinstance(axes, int):
        axes = [axes]
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    return torch.cat(parts, axis)


def split_up(
    x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        size = math.ceil(x.shape[axis] / outputs)
        split = [size] * (outputs - 1) + [x.shape[axis] - size * (outputs - 1)]
    return tuple(x.split(split, axis))


def expand(x: Tensor, shape: list[int]) -> Tensor:
    whole = np.broadcast_shapes(tuple(x.shape), tuple(shape))
    require_room(whole)
    return x.expand(whole)


def tile(x: Tensor, repeats: list[int]) -> Tensor:
    require_room([side * count for side, count in zip(x.shape, repeats, strict=True)])
    return x.repeat(repeats)


def pad(
    x: Tensor,
    pads: list[int],
    value: Any = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    before = [0] * x.ndim
    after = [0] * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        before[axis] = pads[place]
        after[axis] = pads[place + len(pads) // 2]
    require_room([sum(parts) for parts in zip(x.shape, before, after, strict=True)])
    crops = [[min(width, 0) for width in widths] for widths in (before, after)]
    if mode == "constant":
        added = [[max(width, 0) for width in widths] for widths in (before, after)]
        return padded(padded(x, added[0], added[1], single(value or 0)), crops[0], crops[1])
    x = padded(x, crops[0], crops[1])
    for axis, widths in enumerate(zip(before, after, strict=True)):
        if max(widths) > 0:
            copying: Any = mode
            order = np.pad(np.arange(x.shape[axis]), np.maximum(widths, 0), copying)
            x = x.index_select(axis, torch.tensor(order, device=x.device))
    return x


def padded(x: Tensor, before: list[int], after: list[int], value: float = 0) -> Tensor:
    """Pad the last axes with a constant. A negative width crops."""
    if not any(before) and not any(after):
        return x
    pairs = reversed(list(zip(before, after, strict=True)))
    return functional.pad(x, [width for pair in pairs for width in pair], value=value)


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    if mode == "DCR":
        return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x


def triangle(x: Tensor, k: int | list[int] = 0, *, upper: int = 1) -> Tensor:
    if upper:
        return x.triu(single(k))
    return x.tril(single(k))


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": concat,
    "DepthToSpace": depth_to_space,
    "Dropout": dropout,
    "Expand": expand,
    "Flatten": flatten,
    "Identity": identity,
    "Pad": pad,
    "Reshape": reshape,
    "SpaceToDepth": space_to_depth,
    "Split": split_up,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": triangle,
    "Unsqueeze": unsqueeze,
}

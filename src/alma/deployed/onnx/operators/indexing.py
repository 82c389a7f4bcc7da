"""Operators that read or write values by their places."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from alma.deployed.onnx.operators.shapes import single
from alma.deployed.onnx.tensors import require_room

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def slice_of(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    axes = axes or list(range(len(starts)))
    steps = steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.shape[axis]
        first, last, step = slice(max(start, -size), end, step).indices(size)
        if step < 0:  # which PyTorch's slices do not take
            x = x.flip(axis)
            first = size - 1 - first
            last = size - 1 - last
        x = x[(*_all_before(x, axis), slice(first, last, abs(step)))]
    return x


def _all_before(x: Tensor, axis: int) -> tuple[slice, ...]:
    return (slice(None),) * (axis % x.ndim)


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.ndim == 0:  # PyTorch would read its value, which a proof's export cannot
        return gather(x, indices.reshape(1), axis=axis).squeeze(axis)
    if axis % x.ndim == 0:
        return x[indices.long()]
    places: tuple[Any, ...] = (*_all_before(x, axis), indices.long())
    return x[places]


def _from_start(indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    if bool((indices < 0).any()):
        return indices % size
    return indices


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *indices.long().unbind(-1))]


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    places = gather_nd(places, indices).flatten()
    flat = scatter_elements(x.flatten(), places, updates.flatten(), reduction=reduction)
    return flat.reshape(x.shape)


def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    times = torch.arange(x.shape[time_axis], device=x.device).unsqueeze(batch_axis)
    ends = lengths.unsqueeze(time_axis)
    order = torch.where(times < ends, ends - 1 - times, times)
    return x.gather(time_axis, order.reshape(*order.shape, *[1] * (x.ndim - 2)).expand_as(x))


def one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(single(depth))
    require_room([*indices.shape, count])
    indices = indices.long()
    if bool(((indices < 0) | (indices >= count)).any()):
        inside = (indices >= -count) & (indices < count)
        marks = functional.one_hot(indices % count, count) * inside.unsqueeze(-1)
    else:  # the bare call, which the repair of an argmax can follow
        marks = functional.one_hot(indices, count)
    off, on = values.unbind()
    return (off + marks.to(values.dtype) * (on - off)).movedim(-1, axis)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Slice": slice_of,
}

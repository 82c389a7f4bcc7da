"""Operators that sum up, or pick from, the values along some axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alma.deployed.onnx.operators.shapes import single

Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _reducing(function: Reduction) -> Callable[..., Tensor]:
    def operator(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return function(x.unsqueeze(0), [0], False).to(x.dtype)
        return function(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return operator


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if not x.is_floating_point():
        x = x.double()
    return x.mean(axes, keep)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _length(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    # The root of a sum would have no gradient at zero.
    return torch.linalg.vector_norm(x, 2, axes, keep)


def _picking(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return operator


def top_k(
    x: Tensor, k: int | list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(single(k), axis, bool(largest))
    return values, indices


def cumulative_sum(
    x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = single(axis)
    if reverse:
        return cumulative_sum(x.flip(along), along, exclusive=exclusive).flip(along)
    sums = x.cumsum(along, dtype=x.dtype)
    if exclusive:
        zeros = torch.zeros_like(x.narrow(along, 0, 1))
        return torch.cat([zeros, sums.narrow(along, 0, x.shape[along] - 1)], along)
    return sums


OPERATORS: dict[str, Callable[..., Any]] = {
    "ArgMax": _picking(torch.argmax),
    "ArgMin": _picking(torch.argmin),
    "CumSum": cumulative_sum,
    "ReduceL1": _reducing(lambda x, axes, keep: x.abs().sum(axes, keep)),
    "ReduceL2": _reducing(_length),
    "ReduceLogSum": _reducing(lambda x, axes, keep: x.sum(axes, keep).log()),
    "ReduceLogSumExp": _reducing(torch.logsumexp),
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(_mean),
    "ReduceMin": _reducing(torch.amin),
    "ReduceProd": _reducing(_product),
    "ReduceSum": _reducing(lambda x, axes, keep: x.sum(axes, keep)),
    "ReduceSumSquare": _reducing(lambda x, axes, keep: x.square().sum(axes, keep)),
    "TopK": top_k,
}

"""Reading and writing a table at indices that depend on the input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alma.gradients.choices import Choice, SortedIndices
from alma.gradients.pooling import Pooling
from alma.gradients.rules import rearranging
from alma.gradients.rules.casts import is_integer
from alma.gradients.rules.rule import Arguments, Operation, Rule, on_twins
from alma.gradients.surrogates import mixed
from alma.gradients.twins import Twins
from alma.model.nested import map_tensors, tensors_in


def _on_choices(function: Callable[..., Any], op: Operation, result: Any, twins: Twins) -> Any:
    args, kwargs = map_tensors(twins.as_choice, (op.args, op.kwargs))
    return function(*args, **kwargs)


def _indexed(table: Tensor, index: Any) -> Tensor | None:
    parts = index if isinstance(index, tuple) else (index,)
    place = next((i for i, part in enumerate(parts) if isinstance(part, Choice)), None)
    if place is None:
        return None
    if any(part is Ellipsis for part in parts[:place]):
        dim = table.ndim - sum(part is not None for part in parts[place:])
    else:
        dim = sum(part is not None for part in parts[:place])
    choice = parts[place]
    return choice.mixed(table, dim)[(*parts[:place], choice.slots, *parts[place + 1 :])]


def _gathered(table: Tensor, dim: int, index: Choice) -> Tensor:
    dim %= table.ndim
    slots = index.slots
    # An index that is merely expanded along the other axes still has one row of weights per pick.
    for axis in range(slots.ndim):
        if slots.stride(axis) == 0:
            slots = slots.narrow(axis, 0, 1)
    options = table.unsqueeze(-1).transpose(dim, -1).to(index.weights())
    return torch.einsum("...k,...k->...", index.weights()[slots], options)


def _embedded(index: Choice, table: Tensor, *_: Any, **__: Any) -> Tensor:
    return index.mixed(table, 0)[index.slots]


def _selected(table: Tensor, dim: int, index: Choice) -> Tensor:
    return index.mixed(table, dim).index_select(dim, index.slots)


def _taken_along(table: Tensor, index: Choice, dim: int) -> Tensor:
    return _gathered(table, dim, index)


def _taken(table: Tensor, index: Choice) -> Tensor:
    return _embedded(index, table.flatten())


def _one_hot(index: Choice, *_: Any, **__: Any) -> Tensor:
    return index.one_hot()


def _interpolated(table: Tensor, index: Any, twins: Twins) -> Tensor | None:
    """If `index` is a rounded number, read `table` there with a slope to the next entries."""
    position = twins.get(index)
    if not (isinstance(position, Tensor) and is_integer(index)):
        return None
    before = (index - 1).clamp(min=0)
    after = (index + 1).clamp(max=len(table) - 1)
    offset = (position - index).reshape(*index.shape, *[1] * (table.ndim - 1))
    here = table[index]
    return here + offset * torch.where(offset > 0, table[after] - here, here - table[before])


def _getitem(op: Operation, result: Any, twins: Twins) -> Any:
    table, index = op.args
    sloped = _interpolated(table, index, twins)
    if sloped is not None:
        return sloped
    if twins.is_discrete(table):
        return on_twins(op.func, op, twins)
    return _on_choices(_indexed, op, result, twins)


def _embedding(op: Operation, result: Any, twins: Twins) -> Any:
    index, table = op.args[:2]
    sloped = _interpolated(table, index, twins)
    if sloped is not None:
        return sloped
    return _on_choices(_embedded, op, result, twins)


def _gather(op: Operation, result: Any, twins: Twins) -> Any:
    table, dim, index = op.args[:3]
    if isinstance(twins.get(index), SortedIndices) and index.shape[dim] > 1:
        twins.dense.put(result, table)
        return None
    return _on_choices(_gathered, op, result, twins)


def _scattered(
    twins: Twins, base: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None
) -> Tensor | None:
    twin = twins.get(index)
    if isinstance(twin, SortedIndices):
        share = twin.membership(index)
    elif isinstance(twin, Choice):
        share = twin.one_hot().transpose(dim % index.ndim, -1).squeeze(-1)
    else:
        return None
    if share is None:
        return None
    if not isinstance(src, Tensor):
        return mixed(share, value if src is None else src, base)
    dense = twins.dense.get(src)
    if dense is None:
        dense = src.float().mean(dim, keepdim=True)
    return mixed(share, dense, base)


def _scatter_add(op: Operation, result: Any, twins: Twins) -> Tensor | None:
    return _scattered(twins, *op.args, **op.kwargs)


def _scatter(op: Operation, result: Any, twins: Twins) -> Tensor | None:
    pooling = twins.get(op.args[2])
    if isinstance(pooling, Pooling):  # unpooling, written by hand
        return pooling.unpooled(op.args[-1], result)
    return _scattered(twins, *op.args, **op.kwargs)


def _by_mask(call: Arguments) -> bool:
    return any(index.dtype == torch.bool for index in tensors_in(call.args[1:]))


RULES = [
    Rule(
        ("getitem",),
        record=rearranging.keep_winner,
        carry=rearranging.carry_slice,
        follow=_getitem,
        steers=_by_mask,
    ),
    Rule(("index",), steers=_by_mask),
    Rule(("embedding",), follow=_embedding),
    Rule(("index_select",), follow=partial(_on_choices, _selected)),
    Rule(("gather",), follow=_gather),
    Rule(("take_along_dim",), follow=partial(_on_choices, _taken_along)),
    Rule(("take",), follow=partial(_on_choices, _taken)),
    Rule(("one_hot",), follow=partial(_on_choices, _one_hot)),
    Rule(("scatter",), follow=_scatter),
    Rule(("scatter_add",), follow=_scatter_add),
]

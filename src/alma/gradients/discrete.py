"""Apply an operator's rule in a repaired pass: where it makes masks or indices, or reads them."""

from typing import Any

from torch import Tensor

from alma.errors import tolerating
from alma.gradients.rules.rule import Operation, on_twins
from alma.gradients.twins import Twins
from alma.model.nested import map_tensors, tensors_in

_SHAPE_ONLY = ("_like", "new_")
"""Parts of the names of operators that read only a tensor's shape, such as `zeros_like`."""
_UNSUITED = (RuntimeError, TypeError, IndexError, ValueError, AttributeError)
"""A rule may not suit an unusual call. The diagnosis then finds that gradient still blocked."""


def with_surrogate(op: Operation, result: Tensor, twins: Twins) -> Tensor | None:
    """Return the result with its surrogate's derivative, or None if it needs or has none."""
    if op.rule.surrogate is None:
        return None
    with tolerating(*_UNSUITED):
        soft = op.rule.surrogate(op, result, twins)
        if soft is not None and soft.values is not None and soft.values.requires_grad:
            key = op.site.key if soft.kind else None
            return twins.blend(key, soft.kind, result, soft.values)
    return None


def follow(op: Operation, twins: Twins) -> Any:
    """Run an operation that reads a mask or an index with a differentiable stand-in (a twin).

    The result keeps its exact values, and gets the derivative of the same operation on the twins.
    """
    live = op.with_arguments(*map_tensors(twins.live, (op.args, op.kwargs)))
    result = op.func(*live.args, **live.kwargs)
    if any(mark in op.name for mark in _SHAPE_ONLY):
        return result
    if not any(map(Tensor.numel, tensors_in(result))):
        return result
    with tolerating(*_UNSUITED):
        if op.rule.carry and op.rule.carry(op, result, twins):
            return result
        soft = _soft_result(live, result, twins)
        if soft is None:
            return result
        pairs = dict(zip(map(id, tensors_in(result)), tensors_in(soft), strict=True))
        return map_tensors(lambda exact: twins.blend(None, "", exact, pairs[id(exact)]), result)
    return result


def _soft_result(op: Operation, result: Any, twins: Twins) -> Any:
    if op.rule.follow:
        return op.rule.follow(op, result, twins)
    return on_twins(op.func, op, twins)

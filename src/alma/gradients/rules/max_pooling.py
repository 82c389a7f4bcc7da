"""Max-pooling that returns its indices, and the unpooling that reads them."""

from functools import partial
from typing import Any

from alma.gradients.pooling import Pooling
from alma.gradients.rules.rule import Operation, Rule, on_twins
from alma.gradients.twins import Twins


def _record_indices(axes: int, op: Operation, result: Any, twins: Twins) -> None:
    if op.args and isinstance(result, tuple):
        indices = result[1]
        twins.put(indices, Pooling(op.args[0], indices.shape[-axes:], op.site))


def _unpool(op: Operation, result: Any, twins: Twins) -> Any:
    pooling = twins.get(op.args[1])
    if isinstance(pooling, Pooling):
        return pooling.unpooled(op.args[0], result)
    return on_twins(op.func, op, twins)


def _pooling(axes: int) -> Rule:
    names = tuple(
        f"{prefix}max_pool{axes}d{suffix}"
        for prefix in ("", "adaptive_", "fractional_")
        for suffix in ("", "_with_indices")
    )
    return Rule(names, record=partial(_record_indices, axes))


RULES = [
    _pooling(1),
    _pooling(2),
    _pooling(3),
    Rule(("max_unpool1d", "max_unpool2d", "max_unpool3d"), follow=_unpool),
]

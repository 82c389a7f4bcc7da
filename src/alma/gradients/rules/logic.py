"""Logic and masking, with each truth value replaced by a share between 0 and 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alma.gradients.rules.rule import Arguments, Operation, Rule, on_twins
from alma.gradients.surrogates import as_share, mixed
from alma.gradients.twins import Twins


def _negated(a: Tensor) -> Tensor:
    return 1 - a


def _either(a: Tensor, b: Tensor) -> Tensor:
    return as_share(a) + as_share(b) - as_share(a) * as_share(b)


def _only_one(a: Tensor, b: Tensor) -> Tensor:
    return _either(a, b) - a * b


def _on_shares(function: Callable[..., Tensor], op: Operation, result: Any, twins: Twins) -> Any:
    if result.dtype != torch.bool:  # the bits of integers
        return on_twins(op.func, op, twins)
    return on_twins(function, op, twins)


def _where(op: Operation, result: Any, twins: Twins) -> Tensor:
    args, kwargs = twins.as_numbers((op.args, op.kwargs))
    if op.args[0].dtype != torch.bool:  # the method form: yes.where(mask, no)
        args = (args[1], args[0], *args[2:])
    return mixed(*args, **kwargs)


def _filled(z: Tensor, mask: Tensor, value: Any) -> Tensor:
    return mixed(mask, value, z)


def _masked_fill(op: Operation, result: Any, twins: Twins) -> Tensor:
    return on_twins(_filled, op, twins)


def _assigned(op: Operation, result: Any, twins: Twins) -> Any:
    """Return the smooth version of `target[index] = value`."""
    index = op.args[1]
    if not (isinstance(index, Tensor) and index.dtype == torch.bool):
        return on_twins(op.func, op, twins)
    target, mask, value = twins.as_numbers(op.args)
    if torch.as_tensor(value).ndim:  # one value for each chosen row, and none for the others
        return None
    mask = mask.reshape(*mask.shape, *[1] * (target.ndim - mask.ndim))
    return mixed(mask, value, target)


def _lists_positions(call: Arguments) -> bool:
    """`where(mask)`, with no values, is `nonzero`."""
    return len(call.args) + len(call.kwargs) == 1


RULES = [
    Rule(("not", "logical_not", "bitwise_not", "invert"), follow=partial(_on_shares, _negated)),
    Rule(("and", "logical_and", "bitwise_and"), follow=partial(_on_shares, torch.mul)),
    Rule(("or", "logical_or", "bitwise_or"), follow=partial(_on_shares, _either)),
    Rule(("xor", "logical_xor", "bitwise_xor"), follow=partial(_on_shares, _only_one)),
    Rule(("where",), follow=_where, steers=_lists_positions),
    Rule(("masked_fill",), follow=_masked_fill),
    Rule(("setitem",), follow=_assigned),
]

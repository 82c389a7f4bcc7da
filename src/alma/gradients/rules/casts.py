"""Changes of type or device. One from floats to integers truncates."""

from typing import Any

import torch
from torch import Tensor

from alma.gradients import decisions, surrogates
from alma.gradients.choices import Choice, SortedIndices
from alma.gradients.margins import Margin
from alma.gradients.rules.rounding import number_margin
from alma.gradients.rules.rule import Arguments, Code, MarginReader, Operation, Rule, Soft
from alma.gradients.twins import Twins

_INTEGERS = (torch.long, torch.int, torch.short, torch.int8, torch.uint8)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def same_numbers(op: Operation, result: Any, twins: Twins) -> Tensor:
    """The `follow` of an operator that changes no value: return its input's smooth version."""
    return twins.as_numbers(op.args[0]).to(result.device)


def _truncation(op: Operation, result: Tensor, twins: Twins) -> Soft | None:
    z = op.args[0]
    if not (is_integer(result) and z.is_floating_point()):
        return None
    # After an explicit rounding the cast changes nothing, and must not be smoothed again.
    width = op.site.width(z, blocked=lambda _: bool((z != result).any()))
    if width is None:
        return Soft("cut", z)
    return Soft("cut", surrogates.staircase_towards_zero(z, width))


def _conversion_margin(z: Tensor, call: Arguments) -> list[Margin]:
    target = call.given(1, "dtype", "other")
    if isinstance(target, Tensor):
        target = target.dtype
    if target not in _INTEGERS:
        return []
    return number_margin(z, call)


def _truncation_code(z: Tensor, call: Arguments, result: Any) -> Code | None:
    if isinstance(result, Tensor) and is_integer(result):
        return Code(decisions.TRUNCATION, z)
    return None


def _still_indices(op: Operation, result: Any, twins: Twins) -> bool:
    twin = twins.get(op.args[0])
    if not (isinstance(twin, Choice | SortedIndices) and is_integer(result)):
        return False
    twins.put(result, twin)
    return True


def _truncating(names: tuple[str, ...], margin: MarginReader) -> Rule:
    return Rule(
        names,
        surrogate=_truncation,
        margin=margin,
        code=_truncation_code,
        carry=_still_indices,
        follow=same_numbers,
    )


RULES = [
    _truncating(("long", "int", "short", "char", "byte"), number_margin),
    _truncating(("to", "type", "type_as"), _conversion_margin),
    Rule(("float", "double", "half", "bfloat16"), follow=same_numbers),
    Rule(("cpu", "cuda"), carry=_still_indices, follow=same_numbers),
]

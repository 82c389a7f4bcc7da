"""Operators that move or copy values without changing them, so that indices stay indices."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from alma.gradients import choices
from alma.gradients.choices import Choice, SortedIndices
from alma.gradients.pooling import Pooling
from alma.gradients.rules.casts import same_numbers
from alma.gradients.rules.rule import Operation, Rule
from alma.gradients.twins import Twins
from alma.model.nested import tensors_in

_RESHAPING = """view reshape flatten unflatten squeeze unsqueeze permute transpose t T movedim
    expand expand_as repeat view_as reshape_as select slice unbind""".split()  # noqa: SIM905


def keep_winner(op: Operation, result: Any, twins: Twins) -> None:
    """Carry the record of which option won a max or min over to a reshaped copy of its values."""
    found = twins.winners.get(op.given(0, "input"))
    if found is not None and isinstance(result, Tensor):
        twins.winners.put(result, found)


def _carry_reshaped(op: Operation, result: Any, twins: Twins) -> bool:
    indices, *rest = op.args
    twin = twins.get(indices)
    if isinstance(twin, Pooling):
        twins.put(result, twin)
        return True
    choice = twins.as_choice(indices)
    if not isinstance(choice, Choice):
        return False
    slots = op.func(choice.slots, *rest, **op.kwargs)
    for part, moved in zip(tensors_in(result), tensors_in(slots), strict=True):
        twins.put(part, replace(choice, slots=moved))
    return True


def _carry_copy(op: Operation, result: Any, twins: Twins) -> bool:
    twin = twins.get(op.args[0])
    if isinstance(twin, SortedIndices):
        twins.put(result, twin)
        return True
    return _carry_reshaped(op, result, twins)


def carry_slice(op: Operation, result: Any, twins: Twins) -> bool:
    """A slice of sorted indices is sorted too, and one rank of them is a single pick."""
    indices = op.args[0]
    twin = twins.get(indices)
    if isinstance(twin, SortedIndices):
        if result.ndim == indices.ndim:
            twins.put(result, twin)
            return True
        if result.numel() * indices.shape[twin.dim] == indices.numel():
            twins.put(result, twin.as_choice(result))
            return True
    return _carry_reshaped(op, result, twins)


def _carry_joined(op: Operation, result: Any, twins: Twins) -> bool:
    parts, *rest = op.args
    joined = [twin for twin in map(twins.get, parts) if isinstance(twin, Choice)]
    if len(joined) != len(parts):
        return False
    twins.put(result, choices.join(op.func, joined, *rest, **op.kwargs))
    return True


RULES = [
    Rule(tuple(_RESHAPING), record=keep_winner, carry=_carry_reshaped),
    Rule(("clone", "contiguous"), record=keep_winner, carry=_carry_copy, curve="plain"),
    Rule(("detach", "data"), carry=_carry_copy, follow=same_numbers, detaches=True),
    Rule(("stack", "cat"), carry=_carry_joined),
]

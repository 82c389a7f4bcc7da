"""Picking among scores: argmax and its relatives, top-k, sorting and a cold softmax."""

from functools import partial
from typing import Any

from torch import Tensor

from alma.gradients import choices, decisions, margins
from alma.gradients.choices import SortedIndices
from alma.gradients.margins import Margin
from alma.gradients.rules.nonlinearities import ceiling_margin, floor_margin
from alma.gradients.rules.rule import Arguments, Code, MarginReader, Operation, Rule, smoothed_by
from alma.gradients.twins import Twins
from alma.model.nested import tensors_in

# Throughout, `sign` is 1 where the highest score wins, and -1 where the lowest does.


def _has_rivals(scores: Tensor, dim: Any) -> bool:
    return type(dim) is int and scores.shape[dim] > 1


def _is_worth_recording(scores: Tensor, dim: Any) -> bool:
    return scores.requires_grad and scores.numel() > 0 and _has_rivals(scores, dim)


def _record_winner(sign: int, op: Operation, result: Any, twins: Twins) -> None:
    scores = op.given(0, "input")
    dim = op.given(1, "dim", "axis")
    if not _is_worth_recording(scores, dim):
        return
    dim %= scores.ndim
    if sign < 0:
        scores = -scores
    parts = list(tensors_in(result))
    width = partial(op.site.width, scores, choices.lead_movement(dim))
    choice = choices.choice_among(scores, dim, parts[0], width, op.site.reporter("cut"))
    if parts[0].is_floating_point():
        twins.winners.put(parts[0], (choice, dim))
    if not parts[-1].is_floating_point():
        twins.put(parts[-1], choice)


def _record_order(op: Operation, result: Any, twins: Twins, dim: Any, rising: bool) -> None:
    scores = op.given(0, "input")
    if dim is None:
        dim = -1
    if not _is_worth_recording(scores, dim):
        return
    dim %= scores.ndim

    def width(rank: int) -> Tensor | None:
        return op.site.width(-scores if rising else scores, choices.lead_movement(dim, rank))

    parts = list(tensors_in(result))
    twins.put(parts[-1], SortedIndices(scores, dim, width, op.site.reporter("sparse")))
    if parts[0].is_floating_point():
        twins.dense.put(parts[0], scores)


def _record_top(op: Operation, result: Any, twins: Twins) -> None:
    rising = op.given(3, "largest") is False
    _record_order(op, result, twins, op.given(2, "dim", "axis"), rising)


def _record_sorted(op: Operation, result: Any, twins: Twins) -> None:
    rising = not op.given(2, "descending")
    _record_order(op, result, twins, op.given(1, "dim", "axis"), rising)


def _value_margin(sign: int, z: Tensor, call: Arguments) -> list[Margin]:
    return margins.leads(z, sign, call.given(1, "dim", "axis"))


def _index_margin(sign: int, z: Tensor, call: Arguments) -> list[Margin]:
    only_axis = 0 if z.ndim == 1 else None
    return margins.leads(z, sign, call.given(1, "dim", "axis", default=only_axis))


def _extreme_margin(sign: int, paired: MarginReader, z: Tensor, call: Arguments) -> list[Margin]:
    """`max(a, b)` is a clamp, whose margin is `paired`, and `max(a, dim)` is a pick."""
    if isinstance(call.given(1, "other"), Tensor):
        return paired(z, call)
    return _value_margin(sign, z, call)


def _top_sign(call: Arguments) -> int:
    return 1 if call.given(3, "largest", default=True) else -1


def _top_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.leads(z, _top_sign(call), call.given(2, "dim", default=-1), call.given(1, "k"))


def _sort_margin(z: Tensor, call: Arguments) -> list[Margin]:
    dim = call.given(1, "dim", default=-1)
    return [*margins.leads(z, 1, dim), *margins.leads(z, -1, dim)]


def _softmax_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.leads(z, 1, call.given(1, "dim"), kind="kink", depth=3.0)


def _gumbel_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.leads(z, 1, call.kwargs.get("dim", -1), kind="kink", depth=3.0)


def _nearest(sign: int, scores: Tensor, dim: Any) -> Code | None:
    if not _has_rivals(scores, dim):
        return None
    return Code(decisions.NEAREST, (sign * scores).movedim(dim, -1))


def _winner_code(sign: int, z: Tensor, call: Arguments, result: Any) -> Code | None:
    return _nearest(sign, z, call.given(1, "dim", "axis"))


def _top_code(z: Tensor, call: Arguments, result: Any) -> Code | None:
    if call.given(1, "k") != 1:
        return None
    return _nearest(_top_sign(call), z, call.given(2, "dim", "axis", default=-1))


def _sort_code(z: Tensor, call: Arguments, result: Any) -> Code | None:
    sign = 1 if call.given(2, "descending") else -1
    return _nearest(sign, z, call.given(1, "dim", "axis", default=-1))


def _with_indices(name: str, sign: int, margin: MarginReader) -> Rule:
    record = partial(_record_winner, sign)
    return Rule((name,), margin=margin, code=partial(_winner_code, sign), record=record, picks=True)


def _values_only(name: str, sign: int) -> Rule:
    """The rule for `amax` and `amin`. They return no index, so a discrete code arises only where
    the scores are compared with their result."""
    record = partial(_record_winner, sign)
    return Rule((name,), margin=partial(_value_margin, sign), record=record, picks=True)


RULES = [
    _with_indices("argmax", 1, partial(_index_margin, 1)),
    _with_indices("argmin", -1, partial(_index_margin, -1)),
    _with_indices("max", 1, partial(_extreme_margin, 1, floor_margin)),
    _with_indices("min", -1, partial(_extreme_margin, -1, ceiling_margin)),
    _values_only("amax", 1),
    _values_only("amin", -1),
    Rule(("topk",), margin=_top_margin, code=_top_code, record=_record_top),
    Rule(("sort", "argsort"), margin=_sort_margin, code=_sort_code, record=_record_sorted),
    Rule(
        ("softmax",),
        surrogate=smoothed_by(choices.tempered_softmax, "saturated"),
        margin=_softmax_margin,
    ),
    Rule(("gumbel_softmax",), margin=_gumbel_margin),
]

"""Signs, comparisons, thresholds and buckets: results that jump where a value passes another."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alma.gradients import decisions, margins
from alma.gradients.choices import Choice
from alma.gradients.margins import Margin
from alma.gradients.rules.rounding import number_margin
from alma.gradients.rules.rule import Arguments, Code, Operation, Rule, Soft, on_twins, smoothed_by
from alma.gradients.sites import Site
from alma.gradients.surrogates import above, below, bucketed, level_with, signed
from alma.gradients.twins import Twins


def _sign_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.both_ways(z, "jump")


def _gap_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.both_ways(z - call.given(1, "other", "threshold"), "jump")


def _shrink_margin(z: Tensor, call: Arguments) -> list[Margin]:
    edge = call.given(1, "lambd", default=0.5)
    return [Margin(z - edge, 1, "kink"), Margin(-z - edge, -1, "kink")]


def _sign_code(z: Tensor, call: Arguments, result: Any) -> Code:
    return Code(decisions.SIGN, z)


def _winner_code(z: Tensor, call: Arguments, result: Any) -> Code | None:
    """Recognise `distances == distances.min(dim, keepdim=True)` as a nearest code."""
    other = call.given(1, "other")
    if not isinstance(other, Tensor) or other.ndim != z.ndim:
        return None
    for dim in range(z.ndim):
        if not other.shape[dim] == 1 < z.shape[dim]:
            continue
        for sign in (1, -1):
            if torch.equal((sign * z).amax(dim, keepdim=True), sign * other):
                return Code(decisions.NEAREST, (sign * z).movedim(dim, -1))
    return None


def _comparison_code(sign: int, z: Tensor, call: Arguments, result: Any) -> Code:
    """Read a comparison as a one-bit code, or as a nearest code if it marks a min or max.

    `sign` is chosen so that the comparison, or its negation, equals `sign * (z - other) > 0`.
    """
    winner = _winner_code(z, call, result)
    if winner is not None:
        return winner
    return Code(decisions.SIGN, sign * (z - call.given(1, "other")))


def _bucket_code(edges_at: int, z: Tensor, call: Arguments, result: Any) -> Code | None:
    edges = call.given(edges_at, "boundaries", "sorted_sequence")
    if edges.ndim != 1 or not len(edges):
        return None
    right = call.kwargs.get("right", False) or call.kwargs.get("side") == "right"
    return Code(decisions.buckets(edges.detach().to(z), right), z)


def _winner_mask(op: Operation, result: Tensor, twins: Twins) -> Soft | None:
    """Give `scores == scores.min(dim)` the soft one-hot mask of that argmin.

    The min is then reported as the blocker, and not the comparison.
    """
    for argument in op.args:
        found = twins.winners.get(argument)
        if found is not None:
            winner, dim = found
            shape = result.movedim(dim, -1).shape
            return Soft("", winner.one_hot().reshape(shape).movedim(-1, dim))
    return None


def _equal(op: Operation, result: Tensor, twins: Twins) -> Soft | None:
    mask = _winner_mask(op, result, twins)
    if mask is not None:
        return mask
    sides = op.args[:2]
    if all(getattr(side, "requires_grad", False) for side in sides):
        return Soft("cut", level_with(op.site, *sides))
    return None


def _or_equal(step: Callable[..., Tensor], op: Operation, result: Tensor, twins: Twins) -> Soft:
    mask = _winner_mask(op, result, twins)
    if mask is not None:
        return mask
    return Soft("cut", step(op.site, *op.args, **op.kwargs))


def _smoothly(step: Callable[..., Tensor | None], op: Operation, result: Any, twins: Twins) -> Any:
    return on_twins(partial(step, op.site), op, twins)


def _equal_index(op: Operation, result: Any, twins: Twins) -> Any:
    """Read `index == arange(K)` as a one-hot mask."""
    choice = twins.as_choice(op.args[0])
    if isinstance(choice, Choice):
        return choice.one_hot().squeeze(-2)[..., op.args[1].flatten()].reshape(result.shape)
    return on_twins(op.func, op, twins)


def _with_sign(site: Site, size: Any, z: Tensor) -> Tensor:
    return abs(size) * signed(site, z)


def _heaviside(site: Site, z: Tensor, values: Tensor) -> Tensor:
    return above(site, z)


def _thresholded(site: Site, z: Tensor, threshold: float, value: float, **_: Any) -> Tensor:
    return value + above(site, z, threshold) * (z - value)


def _shrunk(site: Site, z: Tensor, lambd: float = 0.5) -> Tensor:
    return z * above(site, z.abs(), lambd)


def _searched(site: Site, edges: Tensor, z: Tensor, **_: Any) -> Tensor | None:
    return bucketed(site, z, edges)


RULES = [
    Rule(
        ("sign", "sgn"), surrogate=smoothed_by(signed, "zero"), margin=_sign_margin, code=_sign_code
    ),
    Rule(
        ("signbit",),
        surrogate=smoothed_by(below, "cut"),
        margin=_sign_margin,
        code=_sign_code,
        follow=partial(_smoothly, below),
    ),
    Rule(
        ("heaviside",),
        surrogate=smoothed_by(_heaviside, "zero"),
        margin=_sign_margin,
        code=_sign_code,
    ),
    Rule(
        ("copysign",),
        surrogate=smoothed_by(_with_sign, "zero"),
        code=_sign_code,
        code_argument=(1, "other"),
    ),
    Rule(
        ("gt", "greater"),
        surrogate=smoothed_by(above, "cut"),
        margin=_gap_margin,
        code=partial(_comparison_code, 1),
        follow=partial(_smoothly, above),
    ),
    Rule(
        ("ge", "greater_equal"),
        surrogate=partial(_or_equal, above),
        margin=_gap_margin,
        code=partial(_comparison_code, -1),
        follow=partial(_smoothly, above),
    ),
    Rule(
        ("lt", "less"),
        surrogate=smoothed_by(below, "cut"),
        margin=_gap_margin,
        code=partial(_comparison_code, -1),
        follow=partial(_smoothly, below),
    ),
    Rule(
        ("le", "less_equal"),
        surrogate=partial(_or_equal, below),
        margin=_gap_margin,
        code=partial(_comparison_code, 1),
        follow=partial(_smoothly, below),
    ),
    Rule(("eq",), surrogate=_equal, code=_winner_code, follow=_equal_index),
    Rule(("isclose",), surrogate=_equal),
    Rule(("threshold",), surrogate=smoothed_by(_thresholded, "zero"), margin=_gap_margin),
    Rule(("hardshrink",), surrogate=smoothed_by(_shrunk, "zero"), margin=_shrink_margin),
    Rule(("softshrink",), margin=_shrink_margin),
    Rule(
        ("bucketize",),
        surrogate=smoothed_by(bucketed, "cut"),
        margin=number_margin,
        code=partial(_bucket_code, 1),
        follow=partial(_smoothly, bucketed),
    ),
    # No margin, since a branch is forced by shifting the first argument, which here is the edges.
    Rule(
        ("searchsorted",),
        surrogate=smoothed_by(_searched, "cut"),
        code=partial(_bucket_code, 0),
        code_argument=(1, "input"),
        follow=partial(_smoothly, _searched),
    ),
]

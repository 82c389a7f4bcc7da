"""Rounding, and what is built on it: floor division, remainders and fake quantisers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from alma.gradients import decisions, margins, surrogates
from alma.gradients.decisions import Decision
from alma.gradients.margins import Margin
from alma.gradients.rules.rule import Arguments, Code, Operation, Rule, Soft, smoothed_by
from alma.gradients.sites import Site
from alma.gradients.twins import Twins

_MODES = {"floor": decisions.FLOOR, "trunc": decisions.TRUNCATION}


def number_margin(z: Tensor, call: Arguments) -> list[Margin]:
    """Use the value itself as the margin, in both directions. This serves operators with many
    thresholds, such as `round`, or with unknown ones, such as `item`."""
    return margins.both_ways(z, "number")


def _rounding_code(decision: Decision, z: Tensor, call: Arguments, result: Any) -> Code:
    return Code(decision, z * 10.0 ** call.kwargs.get("decimals", 0))


def _quotient_code(decision: Decision, z: Tensor, call: Arguments, result: Any) -> Code:
    return Code(decision, z / call.given(1, "other", default=1))


def _quotient(site: Site, a: Any, b: Any, rounding_mode: str = "floor") -> Tensor:
    if rounding_mode == "floor":
        return surrogates.floored(site, a / b)
    return surrogates.truncated(site, a / b)


def _division(op: Operation, result: Tensor, twins: Twins) -> Soft | None:
    if not op.kwargs.get("rounding_mode"):
        return None
    return Soft("zero", _quotient(op.site, *op.args, **op.kwargs))


def _division_margin(z: Tensor, call: Arguments) -> list[Margin]:
    if not call.kwargs.get("rounding_mode"):
        return []
    return number_margin(z, call)


def _division_code(z: Tensor, call: Arguments, result: Any) -> Code | None:
    mode = call.kwargs.get("rounding_mode")
    if not mode:
        return None
    return _quotient_code(_MODES[mode], z, call, result)


def _remainder(site: Site, a: Any, b: Any, rounding_mode: str) -> Tensor:
    return a - b * _quotient(site, a, b, rounding_mode)


def _fraction(site: Site, z: Tensor) -> Tensor:
    return z - surrogates.truncated(site, z)


def _quantised(site: Site, z: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    return (surrogates.rounded(site, z / scale + zero).clamp(low, high) - zero) * scale


def _level_code(z: Tensor, call: Arguments, result: Any, by_channel: bool = False) -> Code:
    shape = [1] * z.ndim
    range_at = 3
    if by_channel:
        shape[call.given(3, "axis")] = -1
        range_at = 4
    scale = torch.as_tensor(call.given(1, "scale")).to(z).reshape(shape)
    zero = torch.as_tensor(call.given(2, "zero_point")).to(z).reshape(shape)
    low = call.given(range_at, "quant_min")
    high = call.given(range_at + 1, "quant_max")
    return Code(decisions.levels(low, high), z / scale + zero)


RULES = [
    Rule(
        ("round",),
        surrogate=smoothed_by(surrogates.rounded, "zero"),
        margin=number_margin,
        code=partial(_rounding_code, decisions.ROUNDING),
    ),
    Rule(
        ("floor",),
        surrogate=smoothed_by(surrogates.floored, "zero"),
        margin=number_margin,
        code=partial(_rounding_code, decisions.FLOOR),
    ),
    Rule(
        ("ceil",),
        surrogate=smoothed_by(surrogates.ceiled, "zero"),
        margin=number_margin,
        code=partial(_rounding_code, decisions.CEILING),
    ),
    Rule(
        ("trunc", "fix"),
        surrogate=smoothed_by(surrogates.truncated, "zero"),
        margin=number_margin,
        code=partial(_rounding_code, decisions.TRUNCATION),
    ),
    Rule(
        ("floor_divide", "floordiv"),
        surrogate=smoothed_by(_quotient, "zero"),
        margin=number_margin,
        code=partial(_quotient_code, decisions.FLOOR),
    ),
    # Division rounds only where it is given a `rounding_mode`.
    Rule(
        ("div", "divide", "truediv", "true_divide"),
        surrogate=_division,
        margin=_division_margin,
        code=_division_code,
        curve="plain",
    ),
    Rule(
        ("remainder", "mod"),
        surrogate=smoothed_by(partial(_remainder, rounding_mode="floor"), "zero"),
        code=partial(_quotient_code, decisions.FLOOR),
        leaves_remainder=True,
    ),
    Rule(
        ("fmod",),
        surrogate=smoothed_by(partial(_remainder, rounding_mode="trunc"), "zero"),
        code=partial(_quotient_code, decisions.TRUNCATION),
        leaves_remainder=True,
    ),
    Rule(
        ("frac",),
        surrogate=smoothed_by(_fraction, "zero"),
        code=partial(_quotient_code, decisions.TRUNCATION),
        leaves_remainder=True,
    ),
    Rule(
        ("fake_quantize_per_tensor_affine",),
        surrogate=smoothed_by(_quantised, "zero"),
        code=_level_code,
    ),
    Rule(("fake_quantize_per_channel_affine",), code=partial(_level_code, by_channel=True)),
]

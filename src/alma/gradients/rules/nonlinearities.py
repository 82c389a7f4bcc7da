"""Continuous functions that are flat somewhere, or that swing fast: activations, clamps, waves."""

from functools import partial

from torch import Tensor

from alma.gradients import margins, surrogates
from alma.gradients.margins import Margin
from alma.gradients.rules.rule import Arguments, MarginReader, Operation, Rule, Soft
from alma.gradients.twins import Twins


def _flat_below(depth: float) -> MarginReader:
    """For a rectifier, which is as good as flat from `depth` below zero."""
    return lambda z, call: margins.knee(z, 1, depth)


def _flat_beyond(depth: float) -> MarginReader:
    """For a squashing function, which is as good as flat from `depth` either side of zero."""
    return lambda z, call: margins.both_ways(z, "kink", depth)


def _abs_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return [*margins.knee(z, 1)[1:], *margins.knee(z, -1)[1:]]


def _clamp_margin(
    z: Tensor, call: Arguments, low: float | None = None, high: float | None = None
) -> list[Margin]:
    lower = call.given(1, "min", "min_val", default=low)
    upper = call.given(2, "max", "max_val", default=high)
    return margins.between(z, lower, upper)


def floor_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.between(z, call.given(1, "min", "other"), None)


def ceiling_margin(z: Tensor, call: Arguments) -> list[Margin]:
    return margins.between(z, None, call.given(1, "max", "other"))


def _wave(op: Operation, result: Tensor, twins: Twins) -> Soft:
    return Soft("misleading", surrogates.averaged_wave(op.site, op.func, *op.args, **op.kwargs))


RULES = [
    Rule(("relu",), margin=_flat_below(0.0), curve="rectifying"),
    Rule(("relu6",), margin=_flat_below(0.0), curve="saturating"),
    Rule(("leaky_relu", "prelu", "rrelu"), margin=_flat_below(0.0)),
    Rule(("gelu", "elu", "celu", "selu", "hardswish"), margin=_flat_below(2.0)),
    Rule(("softplus",), margin=_flat_below(2.0), curve="plain"),
    Rule(("silu", "mish"), margin=_flat_below(3.0)),
    Rule(("exp",), margin=_flat_below(3.0), curve="plain"),
    Rule(("sigmoid", "expit", "hardsigmoid"), margin=_flat_beyond(3.0), curve="saturating"),
    Rule(("tanh",), margin=_flat_beyond(2.0), curve="saturating"),
    Rule(("erf",), margin=_flat_beyond(1.5), curve="saturating"),
    Rule(("erfc", "ndtr", "atan", "arctan", "softsign"), curve="saturating"),
    Rule(("abs",), margin=_abs_margin, curve="plain"),
    Rule(("clamp", "clip"), margin=_clamp_margin, curve="saturating"),
    Rule(("hardtanh",), margin=partial(_clamp_margin, low=-1, high=1), curve="saturating"),
    Rule(("clamp_min", "maximum"), margin=floor_margin, curve="saturating"),
    Rule(("clamp_max", "minimum"), margin=ceiling_margin, curve="saturating"),
    Rule(("fmax",), margin=floor_margin),
    Rule(("fmin",), margin=ceiling_margin),
    Rule(("sin", "cos"), surrogate=_wave),
]

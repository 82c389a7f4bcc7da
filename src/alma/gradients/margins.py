"""For each kind of operation that can switch: how far its input is from doing so."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from alma.gradients.choices import PICKS

Kind = Literal["jump", "kink", "number"]
"""The result jumps, or starts to move, at margin 0. A `number` has no threshold that we can see."""

_COMPARING = frozenset("gt ge greater greater_equal lt le less less_equal".split())  # noqa: SIM905
_SIGNS = frozenset({"sign", "sgn", "signbit", "heaviside"})
_RECTIFIERS = dict.fromkeys(("relu", "relu6", "leaky_relu", "prelu", "rrelu"), 0.0)
_RECTIFIERS |= dict.fromkeys(("gelu", "elu", "celu", "selu", "softplus", "hardswish"), 2.0)
_RECTIFIERS |= dict.fromkeys(("silu", "mish", "exp"), 3.0)
"""Each is flat below zero, or as good as flat from this depth on."""
_SQUASHING = {"sigmoid": 3.0, "expit": 3.0, "hardsigmoid": 3.0, "tanh": 2.0, "erf": 1.5}
_COUNTING = frozenset(
    """item numpy array tolist round floor ceil trunc floordiv floor_divide bucketize long int short
    byte""".split()  # noqa: SIM905
)
_FEW_NUMBERS = 4


@dataclass(frozen=True)
class Margin:
    """Positive on the far side. It grows with `sign` times the operation's first argument."""

    values: Tensor
    sign: int
    kind: Kind
    depth: float = 0.0
    """How far below zero the margin must be for the gradient to say nothing of the far side."""
    axis: int | None = None
    """The axis of the options, where the operation chooses among some."""
    levels_off: bool = False
    """Whether the far side is the flat one, which a gradient seldom has reason to miss."""


def margins_of(name: str, args: Any, kwargs: dict[str, Any], rows: int) -> list[Margin]:
    """Return a margin for each way in which an operation can switch. Most have none."""
    z = args[0] if args else None
    if not (isinstance(z, Tensor) and z.is_floating_point() and z.numel()):
        return []

    def given(place: int, *names: str, default: Any = None) -> Any:
        named = (kwargs[name] for name in names if name in kwargs)
        return args[place] if len(args) > place else next(named, default)

    if name in _COMPARING:
        return _both(z - given(1, "other"), "jump")
    if name in _SIGNS:
        return _both(z, "jump")
    if name == "threshold":
        return _both(z - given(1, "threshold"), "jump")
    if name in _RECTIFIERS:
        return _knee(z, 1, _RECTIFIERS[name])
    if name in _SQUASHING:
        return _both(z, "kink", _SQUASHING[name])
    if name == "abs":
        return [*_knee(z, 1)[1:], *_knee(z, -1)[1:]]
    if name in ("softshrink", "hardshrink"):
        edge = given(1, "lambd", default=0.5)
        return [Margin(z - edge, 1, "kink"), Margin(-z - edge, -1, "kink")]
    if name in ("clamp", "clip", "hardtanh"):
        ends = (-1, 1) if name == "hardtanh" else (None, None)
        low = given(1, "min", "min_val", default=ends[0])
        return _between(z, low, given(2, "max", "max_val", default=ends[1]))
    paired = name in ("max", "min") and isinstance(given(1, "other"), Tensor)
    if paired or name in ("clamp_min", "clamp_max", "maximum", "minimum", "fmax", "fmin"):
        edge = given(1, "min", "max", "other")
        floors = name in ("clamp_min", "maximum", "fmax", "max")
        return _between(z, edge, None) if floors else _between(z, None, edge)
    if name == "topk":
        sign = 1 if given(3, "largest", default=True) else -1
        return _leads(z, sign, given(2, "dim", default=-1), given(1, "k"))
    if name in ("sort", "argsort"):
        dim = given(1, "dim", default=-1)
        return [*_leads(z, 1, dim), *_leads(z, -1, dim)]
    if name in PICKS:
        whole = 0 if z.ndim == 1 and name.startswith("arg") else None
        return _leads(z, PICKS[name], given(1, "dim", "axis", default=whole))
    if name in ("softmax", "gumbel_softmax"):
        dim = given(1, "dim") if name == "softmax" else kwargs.get("dim", -1)
        return _leads(z, 1, dim, kind="kink", depth=3.0)
    counts = name in _COUNTING or (name == "to" and given(1, "dtype") in (torch.long, torch.int))
    return _both(z, "number") if counts and z.numel() <= _FEW_NUMBERS * rows else []


def _both(gap: Tensor, kind: Kind, depth: float = 0.0) -> list[Margin]:
    return [Margin(gap, 1, kind, depth), Margin(-gap, -1, kind, depth)]


def _knee(gap: Tensor, sign: int, depth: float = 0.0) -> list[Margin]:
    """For a function that moves where `sign * gap` is positive, and is flat elsewhere."""
    waking = Margin(sign * gap, sign, "kink", depth)
    return [waking, Margin(-waking.values, -sign, "kink", depth, levels_off=True)]


def _between(z: Tensor, low: Any, high: Any) -> list[Margin]:
    return [
        *([] if low is None else _knee(z - low, 1)),
        *([] if high is None else _knee(z - high, -1)),
    ]


def _leads(
    scores: Tensor, sign: int, dim: Any, count: int = 1, kind: Kind = "jump", depth: float = 0.0
) -> list[Margin]:
    """Return how far each option is ahead of the best one that it would keep out of the top."""
    if type(dim) is not int or not scores.ndim or not 0 < count < scores.shape[dim]:
        return []
    scores = sign * scores
    last, next_best = scores.topk(count + 1, dim).values.narrow(dim, count - 1, 2).chunk(2, dim)
    lead = scores - torch.where(scores >= last, next_best, last)
    return [Margin(lead, sign, kind, depth, dim % scores.ndim)]

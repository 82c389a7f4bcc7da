"""The operations that turn numbers into discrete codes, however they are spelled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_PICKS = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_SIGNS = ("sign", "sgn", "signbit", "heaviside")
_TESTS = dict.fromkeys(("gt", "greater", "le", "less_equal"), 1)
_TESTS |= dict.fromkeys(("lt", "less", "ge", "greater_equal"), -1)
"""The sign that makes each a strict `> 0`, or its negation."""
_CASTS = ("to", "type", "long", "int", "short", "char", "byte")


@dataclass(frozen=True)
class Decision:
    words: str
    code: Callable[[Tensor], Tensor]
    margin: Callable[[Tensor, Tensor], Tensor]
    """From a value and a code: how far the value lies outside that code. Negative inside."""


def _lead_of_rival(scores: Tensor, code: Tensor) -> Tensor:
    rival = scores.scatter(-1, code[..., None], -torch.inf).amax(-1)
    return rival - scores.gather(-1, code[..., None])[..., 0]


def _past_truncation(value: Tensor, code: Tensor) -> Tensor:
    return (value - code - code.sign() / 2).abs() - torch.where(code == 0, 1, 0.5)


NEAREST = Decision("nearest code", lambda scores: scores.argmax(-1), _lead_of_rival)
SIGN = Decision("sign", lambda value: value > 0, lambda value, code: value.where(~code, -value))
_ROUNDINGS = {
    "round": Decision("rounding", torch.round, lambda value, code: (value - code).abs() - 0.5),
    "floor": Decision(
        "rounding", torch.floor, lambda value, code: (value - code - 0.5).abs() - 0.5
    ),
    "ceil": Decision("rounding", torch.ceil, lambda value, code: (value - code + 0.5).abs() - 0.5),
    "trunc": Decision("rounding", torch.trunc, _past_truncation),
}
_ROUNDINGS["fix"] = _ROUNDINGS["trunc"]
REMAINDERS = {"remainder": "floor", "mod": "floor", "fmod": "trunc", "frac": "trunc"}
"""These return what a rounding leaves over, and the model subtracts that."""
_BUCKETS = ("bucketize", "searchsorted")
_QUANTISERS = ("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine")
NAMES = frozenset(
    {*_PICKS, *_SIGNS, *_TESTS, *_CASTS, *_ROUNDINGS, "topk", "sort", "argsort", "eq"}
    | {"floordiv", "floor_divide", "div", "copysign", *REMAINDERS, *_BUCKETS, *_QUANTISERS}
)


def _buckets(edges: Tensor, right: bool) -> Decision:
    ends = torch.cat([edges.new_full((1,), -torch.inf), edges, edges.new_full((1,), torch.inf)])

    def margin(value: Tensor, code: Tensor) -> Tensor:
        return torch.maximum(ends[code] - value, value - ends[code + 1])

    def code(value: Tensor) -> Tensor:
        return torch.bucketize(value.detach().contiguous(), edges, right=right)

    return Decision("bucket", code, margin)


def _levels(low: int, high: int) -> Decision:
    def margin(value: Tensor, code: Tensor) -> Tensor:
        up = (value - code).where(code < high, -torch.inf)
        return torch.maximum(up, (code - value).where(code > low, -torch.inf)) - 0.5

    return Decision("rounding", lambda value: value.round().clamp(low, high), margin)


def _quantised(name: str, value: Tensor, rest: Any, kwargs: Any) -> tuple[Decision, Tensor]:
    order = ["scale", "zero_point", *["axis"] * ("channel" in name), "quant_min", "quant_max"]
    given = dict(zip(order, rest, strict=False)) | kwargs
    shape = [-1 if axis == given.get("axis") else 1 for axis in range(value.ndim)]
    scale, zero = (torch.as_tensor(given[key]).to(value).reshape(shape) for key in order[:2])
    return _levels(given["quant_min"], given["quant_max"]), value / scale + zero


def decision_of(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Decision, Tensor] | None:
    """Return a call's kind and the value that decides it, if it makes codes.

    For a nearest code, that value is the scores, with the rivals last and the highest winning.
    """
    if name in ("searchsorted", "copysign") and len(args) > 1:  # whose second argument decides
        args = (args[1], args[0], *args[2:])
    value, rest = (args[0], args[1:]) if args else (kwargs.get("input"), ())
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim):
        return None
    if name in _ROUNDINGS:
        return _ROUNDINGS[name], value * 10.0 ** kwargs.get("decimals", 0)
    if name in ("floordiv", "floor_divide", "div"):
        mode = kwargs.get("rounding_mode", None if name == "div" else "floor")
        return (_ROUNDINGS[mode], value / rest[0]) if mode and rest else None
    if name in REMAINDERS:
        return _ROUNDINGS[REMAINDERS[name]], value / (rest[0] if rest else kwargs.get("other", 1))
    if name in _QUANTISERS:
        return _quantised(name, value, rest, kwargs)
    if name in _BUCKETS:
        edges = rest[0] if rest else kwargs["boundaries"]
        right = kwargs.get("right", False) or kwargs.get("side") == "right"
        is_one_list = edges.ndim == 1 and len(edges)
        return (_buckets(edges.detach().to(value), right), value) if is_one_list else None
    if name in _CASTS:
        whole = isinstance(result, Tensor) and not result.is_floating_point()
        return (_ROUNDINGS["trunc"], value) if whole and result.dtype != torch.bool else None
    if name in _SIGNS or name == "copysign":
        return SIGN, value
    if name == "eq" or name in _TESTS:
        other = rest[0] if rest else kwargs["other"]
        scores = _against_own_extreme(value, other)
        if scores is not None:
            return NEAREST, scores
        return None if name == "eq" else (SIGN, _TESTS[name] * (value - other))
    return _picked(name, value, rest, kwargs)


def _picked(name: str, value: Tensor, rest: Any, kwargs: Any) -> tuple[Decision, Tensor] | None:
    order = ("k", "dim", "largest") if name == "topk" else ("dim", "descending")
    given = dict(zip(order, rest, strict=False)) | kwargs
    dim = given.get("dim", given.get("axis", None if name in _PICKS else -1))
    if type(dim) is not int or value.shape[dim] < 2 or given.get("k", 1) != 1:
        return None
    highest = given.get("largest", True) if name == "topk" else given.get("descending", False)
    return NEAREST, (_PICKS.get(name, 1 if highest else -1) * value).movedim(dim, -1)


def _against_own_extreme(value: Tensor, other: Any) -> Tensor | None:
    """Recognise `distances == distances.min(dim, keepdim=True)`."""
    if not isinstance(other, Tensor) or other.ndim != value.ndim:
        return None
    for dim in range(value.ndim):
        for sign in (1, -1) if other.shape[dim] == 1 < value.shape[dim] else ():
            if torch.equal((sign * value).amax(dim, keepdim=True), sign * other):
                return (sign * value).movedim(dim, -1)
    return None

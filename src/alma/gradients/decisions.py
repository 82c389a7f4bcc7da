"""The operations that turn numbers into discrete codes, however they are spelled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_PICKS = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_SIGNS = ("sign", "sgn", "signbit", "heaviside")
_TESTS = {"gt": 1, "greater": 1, "le": 1, "lt": -1, "less": -1, "ge": -1}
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
NAMES = frozenset(
    {*_PICKS, *_SIGNS, *_TESTS, *_CASTS, *_ROUNDINGS, "topk", "sort", "argsort", "eq"}
    | {"floordiv", "floor_divide", "div"}
)


def decision_of(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Decision, Tensor] | None:
    """Return a call's kind and the value that decides it, if it makes codes.

    For a nearest code, that value is the scores, with the rivals last and the highest winning.
    """
    value, rest = (args[0], args[1:]) if args else (kwargs.get("input"), ())
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim):
        return None
    if name in _ROUNDINGS:
        return _ROUNDINGS[name], value * 10.0 ** kwargs.get("decimals", 0)
    if name in ("floordiv", "floor_divide", "div"):
        mode = kwargs.get("rounding_mode", None if name == "div" else "floor")
        return (_ROUNDINGS[mode], value / rest[0]) if mode and rest else None
    if name in _CASTS:
        whole = isinstance(result, Tensor) and not result.is_floating_point()
        return (_ROUNDINGS["trunc"], value) if whole and result.dtype != torch.bool else None
    if name in _SIGNS:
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

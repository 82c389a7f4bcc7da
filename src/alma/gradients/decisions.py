"""The ways in which numbers become discrete codes, and how far a value is from leaving its code."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Decision:
    words: str
    """What a report calls it."""
    code: Callable[[Tensor], Tensor]
    """From a value: its code."""
    margin: Callable[[Tensor, Tensor], Tensor]
    """From a value and a code: how far the value lies outside that code. Negative inside."""


def _lead_of_rival(scores: Tensor, code: Tensor) -> Tensor:
    rival = scores.scatter(-1, code[..., None], -torch.inf).amax(-1)
    return rival - scores.gather(-1, code[..., None])[..., 0]


def _past_truncation(value: Tensor, code: Tensor) -> Tensor:
    return (value - code - code.sign() / 2).abs() - torch.where(code == 0, 1, 0.5)


NEAREST = Decision("nearest code", lambda scores: scores.argmax(-1), _lead_of_rival)
"""Its values are scores, with the options along the last axis and the highest winning."""
SIGN = Decision("sign", lambda value: value > 0, lambda value, code: value.where(~code, -value))
ROUNDING = Decision("rounding", torch.round, lambda value, code: (value - code).abs() - 0.5)
FLOOR = Decision("rounding", torch.floor, lambda value, code: (value - code - 0.5).abs() - 0.5)
CEILING = Decision("rounding", torch.ceil, lambda value, code: (value - code + 0.5).abs() - 0.5)
TRUNCATION = Decision("rounding", torch.trunc, _past_truncation)


def buckets(edges: Tensor, right: bool) -> Decision:
    """The code is the interval between two of `edges`, as `torch.bucketize` numbers them."""
    ends = torch.cat([edges.new_full((1,), -torch.inf), edges, edges.new_full((1,), torch.inf)])

    def margin(value: Tensor, code: Tensor) -> Tensor:
        return torch.maximum(ends[code] - value, value - ends[code + 1])

    def code(value: Tensor) -> Tensor:
        return torch.bucketize(value.detach().contiguous(), edges, right=right)

    return Decision("bucket", code, margin)


def levels(low: int, high: int) -> Decision:
    """The code is the nearest integer from `low` to `high`."""

    def margin(value: Tensor, code: Tensor) -> Tensor:
        up = (value - code).where(code < high, -torch.inf)
        down = (code - value).where(code > low, -torch.inf)
        return torch.maximum(up, down) - 0.5

    return Decision("rounding", lambda value: value.round().clamp(low, high), margin)

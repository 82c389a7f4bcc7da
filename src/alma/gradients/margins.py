"""Margins: how far an operation's input is from a point where the operation switches."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

MarginKind = Literal["jump", "kink", "number"]
"""At margin 0, a "jump" changes its result at once, and a "kink" changes its slope. A "number" is
rounded or read by Python, so that we cannot see its threshold and take its value as the margin."""


@dataclass(frozen=True)
class Margin:
    """One way in which an operation can switch."""

    values: Tensor
    """Positive where the operation has switched, and negative where it has not."""
    sign: int
    """1 if the values rise with the operation's first argument, and -1 if they fall."""
    kind: MarginKind
    depth: float = 0.0
    """How far below zero the margin must be before the gradient gives no hint of the switch. It is
    0 for ReLU, and more for a smooth curve such as GELU."""
    axis: int | None = None
    """The axis of the options, where the operation chooses among some."""
    levels_off: bool = False
    """Whether switching leads into the flat part of the function, as when a ReLU turns off. The
    gradient already sees such a unit, so the search seldom needs to force this switch."""


def both_ways(gap: Tensor, kind: MarginKind, depth: float = 0.0) -> list[Margin]:
    """For an operation that switches where `gap` passes zero, upwards or downwards."""
    return [Margin(gap, 1, kind, depth), Margin(-gap, -1, kind, depth)]


def knee(gap: Tensor, sign: int, depth: float = 0.0) -> list[Margin]:
    """For a function that moves where `sign * gap` is positive, and is flat elsewhere."""
    waking = Margin(sign * gap, sign, "kink", depth)
    return [waking, Margin(-waking.values, -sign, "kink", depth, levels_off=True)]


def between(z: Tensor, low: Any, high: Any) -> list[Margin]:
    """For a clamp. Either end may be None."""
    found = []
    if low is not None:
        found += knee(z - low, 1)
    if high is not None:
        found += knee(z - high, -1)
    return found


def leads(
    scores: Tensor,
    sign: int,
    dim: Any,
    count: int = 1,
    kind: MarginKind = "jump",
    depth: float = 0.0,
) -> list[Margin]:
    """Return how far each option is ahead of the best one that it would keep out of the top."""
    if type(dim) is not int or not scores.ndim or not 0 < count < scores.shape[dim]:
        return []
    scores = sign * scores
    last, next_best = scores.topk(count + 1, dim).values.narrow(dim, count - 1, 2).chunk(2, dim)
    lead = scores - torch.where(scores >= last, next_best, last)
    return [Margin(lead, sign, kind, depth, dim % scores.ndim)]

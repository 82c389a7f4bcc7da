"""The backward pass (CROWN: Zhang and others, 2018), with slopes that are tuned for each box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from alma.proofs.ball import Ball
from alma.proofs.network import Network
from alma.proofs.totals import Total
from alma.proofs.zonotopes import Span, enclose

_TUNING_STEPS = 12
_RATE = 0.5
"""Adam's first step on a slope, as a share of that curve's `bend`."""


class Value(NamedTuple):
    """sign × total(network(x) − aim), which a proof bounds from below."""

    network: Network
    total: Total
    sign: int


@dataclass(frozen=True)
class Bounds:
    floor: Tensor
    """No point of the box has a lower value, whatever the model's rounding."""
    line_floor: Tensor
    line: Tensor
    """The slopes of a linear lower bound on the value, by input. `line_floor` is that bound's
    minimum, at one corner of the box."""
    points: Tensor
    """Points of the box that may have a low value: (boxes, points, inputs)."""
    blame: Tensor
    """How much of the floor's looseness comes from each input's width."""


def bound(
    value: Value,
    low: Tensor,
    high: Tensor,
    aim: Tensor,
    doubt: Tensor,
    steps: int,
    ball: Ball | None = None,
) -> Bounds:
    found = enclose(value.network, low, high, aim, doubt, ball)
    spans, inputs = found.spans, value.network.inputs
    last, floor, guess = value.total.first_look(found, value.sign, steps)
    slopes = _tuned(value, spans, [*(span.slope for span in spans[:-1]), last], low, high, ball)
    offset, (line, *weights) = _backward(value, spans, slopes)
    corner = torch.where(line > 0, low, high)
    line_floor, points = offset + (line * corner).sum(1), [corner]
    middle, half = (low + high) / 2, (high - low) / 2
    if ball is not None:
        least, points[0] = ball.least(line, low, high)
        floor, middle, half = floor.fmax(offset + least), ball.centre, ball.scale
    if guess is not None:
        points.insert(0, middle + guess[:, :inputs].nan_to_num() * half)
    rounding = value.total.doubt(found)
    line_floor = line_floor - rounding
    line_floor = line_floor.where(found.finite & line_floor.isfinite(), -torch.inf)
    floor = (floor - rounding).where(line_floor > -torch.inf, -torch.inf).fmax(line_floor)
    weights.append(torch.full_like(last, value.total.looseness(value.sign)))
    return Bounds(floor, line_floor, line, torch.stack(points, 1), _blame(spans, weights))


def _tuned(
    value: Value,
    spans: list[Span],
    slopes: list[Tensor],
    low: Tensor,
    high: Tensor,
    ball: Ball | None,
) -> list[Tensor]:
    """Return the slopes with the highest floor that a few steps of Adam come across."""
    widths = [layer.width for layer in value.network.layers]
    start = best = torch.cat(slopes, 1)
    scale = torch.cat([*(span.bend for span in spans[:-1]), value.total.scale(spans[-1])], 1)
    tilt, highest = torch.zeros_like(start).requires_grad_(), torch.full_like(low[:, 0], -torch.inf)
    optimizer = torch.optim.Adam([tilt], betas=(0.6, 0.9), eps=1e-30)
    for step in range(_TUNING_STEPS):
        with torch.enable_grad():
            tried = start + tilt * scale
            floor, (line, *_) = _backward(value, spans, tried.split(widths, 1))
            if ball is None:
                floor = floor + (line * torch.where(line > 0, low, high)).sum(1)
            else:
                floor = floor + ball.least(line, low, high)[0]
            (tilt.grad,) = torch.autograd.grad(-floor.sum(), tilt)
        best = torch.where((floor > highest)[:, None], tried.detach(), best)
        highest = highest.fmax(floor.detach())
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _TUNING_STEPS)
        optimizer.step()
    return list(best.split(widths, 1))


def _backward(
    value: Value, spans: list[Span], slopes: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Replace each curve by a line, last first. Return the offset, and each source's weight."""
    layers, blank = value.network.layers, slopes[0].new_zeros(len(slopes[0]), value.network.inputs)
    weights = [blank, *(torch.zeros_like(slope) for slope in slopes[:-1])]
    passed, total = value.total.line(slopes[-1], spans[-1], value.sign)
    for number in reversed(range(len(spans))):
        layer, span = layers[number], spans[number]
        if number < len(spans) - 1:
            weight = weights[number + 1]
            below, above = layer.curve.band(slopes[number], span.low, span.high)
            passed = weight * slopes[number]
            total = total + (weight * torch.where(weight > 0, below, above)).sum(1)
        total = total + (passed * span.bias - passed.abs() * span.error).sum(1)
        for source, matrix in layer.linear.matrices.items():
            weights[source] = weights[source] + passed @ matrix.T
    return total, weights


def _blame(spans: list[Span], weights: list[Tensor]) -> Tensor:
    """Share each curve's looseness among the inputs that make its span wide."""
    pairs = zip(spans, weights, strict=True)
    shares = [span.reach @ (weight.abs() * span.bend)[..., None] for span, weight in pairs]
    return torch.cat(shares, 2).sum(2).nan_to_num()

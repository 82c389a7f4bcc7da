"""The backward pass (CROWN: Zhang and others, 2018), with slopes that are tuned for each box."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.proofs.network import Network
from alma.proofs.zonotopes import Span, enclose, farthest, nearest

_TUNING_STEPS = 12
_RATE = 0.5
"""Adam's first step on a slope, as a share of that curve's `bend`."""
_SQUARE_RATE = 0.1
"""A factor on the step for the slopes of the final squaring, which start near their best values."""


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
    network: Network, sign: int, low: Tensor, high: Tensor, aim: Tensor, doubt: Tensor, steps: int
) -> Bounds:
    """Bound the value sign·‖output − aim‖² from below, over each box."""
    found = enclose(network, low, high, aim, doubt)
    spans, slopes = found.spans, [span.slope for span in found.spans]
    if sign > 0:
        residual, guess = nearest(found.centre, found.generators, steps)
        floor, slopes[-1] = torch.zeros_like(low[:, 0]), 2 * residual
    else:
        length, guess = farthest(found.centre, found.generators, 20)
        floor = -(length + spans[-1].error.norm(dim=1)).square()
    slopes = _tuned(network, spans, slopes, sign, low, high)
    line_floor, (line, *weights) = _backward(network, spans, slopes, sign, low, high)
    line_floor = line_floor.where(found.finite & line_floor.isfinite(), -torch.inf)
    floor = floor.where(line_floor > -torch.inf, -torch.inf).fmax(line_floor)
    moves = torch.stack([guess[:, : network.width], -line.sign()], 1).nan_to_num()
    points = (low + high)[:, None] / 2 + moves * (high - low)[:, None] / 2
    # A tangent to the square loses nothing, so it counts only where no other curve is loose.
    weights[-1] = weights[-1] * (1e-6 if sign > 0 else 1)
    return Bounds(floor, line_floor, line, points, _blame(spans, weights))


def _tuned(
    network: Network, spans: list[Span], slopes: list[Tensor], sign: int, low: Tensor, high: Tensor
) -> list[Tensor]:
    """Return the slopes with the highest floor that a few steps of Adam come across."""
    widths = [layer.width for layer in network.layers]
    start = best = torch.cat(slopes, 1)
    scale = torch.cat([span.bend for span in spans], 1)
    scale[:, -network.width :] *= _SQUARE_RATE
    tilt, highest = torch.zeros_like(start).requires_grad_(), torch.full_like(low[:, 0], -torch.inf)
    optimizer = torch.optim.Adam([tilt], betas=(0.6, 0.9), eps=1e-30)
    for step in range(_TUNING_STEPS):
        with torch.enable_grad():
            tried = start + tilt * scale
            floor = _backward(network, spans, tried.split(widths, 1), sign, low, high)[0]
            (tilt.grad,) = torch.autograd.grad(-floor.sum(), tilt)
        best = torch.where((floor > highest)[:, None], tried.detach(), best)
        highest = highest.fmax(floor.detach())
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _TUNING_STEPS)
        optimizer.step()
    return list(best.split(widths, 1))


def _backward(
    network: Network,
    spans: list[Span],
    slopes: Sequence[Tensor],
    sign: int,
    low: Tensor,
    high: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """Replace each curve by a line, last first. Return the floor, and each source's weight."""
    weights = [torch.zeros_like(low), *(torch.zeros_like(slope) for slope in slopes)]
    weights[-1], total = weights[-1] + sign, torch.zeros_like(low[:, 0])
    for number in reversed(range(len(spans))):
        layer, span, weight = network.layers[number], spans[number], weights[number + 1]
        below, above = layer.curve.band(slopes[number], span.low, span.high)
        passed = weight * slopes[number]
        offset = weight * torch.where(weight > 0, below, above)
        total = total + (offset + passed * span.bias - passed.abs() * span.error).sum(1)
        for source, matrix in layer.linear.matrices.items():
            weights[source] = weights[source] + passed @ matrix.T
    return total + (weights[0] * torch.where(weights[0] > 0, low, high)).sum(1), weights


def _blame(spans: list[Span], weights: list[Tensor]) -> Tensor:
    """Share each curve's looseness among the inputs that make its span wide."""
    pairs = zip(spans, weights, strict=True)
    shares = [span.reach @ (weight.abs() * span.bend)[..., None] for span, weight in pairs]
    return torch.cat(shares, 2).sum(2).nan_to_num()

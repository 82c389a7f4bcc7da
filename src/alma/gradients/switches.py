"""A switch is some units of a gate. Its lead says how near an input is to flipping it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from alma.gradients.gates import Gate, Gates
from alma.gradients.trials import input_gradient

_BLEND = 0.1
"""Switches whose leads lie within about this share of their reach are climbed together."""


class Lead(NamedTuple):
    """For each row: the margin, its gradient, and how many of the values are on the far side."""

    value: Tensor
    gradient: Tensor
    flipped: Tensor


@dataclass(frozen=True, eq=False)
class Switch:
    gate: Gate
    units: Tensor
    """Which of the gate's units belong to it."""
    scale: float
    """About how far a legal change can move its margin."""
    exact: bool
    """Whether it is one margin, so that it flips just where its lead passes 0."""
    decides: bool = True
    """False for one unit of a wide layer, whose other units carry the signal already."""


Route = tuple[Switch, ...]
"""Switches to flip together. A later one may be reached only through an earlier one."""


def lead_of(
    gates: Gates, gate: Gate, units: Tensor, scale: float, points: Tensor, indices: Sequence[int]
) -> Lead:
    """`units` has a row for each point. A point that misses the gate has a lead of −∞."""
    parts = []
    for rows in gates.parts(len(points)):
        own = points[rows].clone().requires_grad_()
        margins, chosen = gates.margins(gate, own, indices[rows]), units[rows, :, None]
        if margins is None:
            nothing = own.new_zeros(len(own))
            parts.append(Lead(nothing - math.inf, torch.zeros_like(own), nothing))
            continue
        value, width = margins.to(own.dtype), scale / 8
        # Of several jumps, one that has flipped has no more to give.
        if gate.kind == "jump" and (margins.shape[2] > 1 or int(chosen.sum()) > len(own)):
            value = width * logsigmoid(value / width)
        value = width * (value / width).where(chosen, -math.inf).logsumexp((1, 2))
        gradient = input_gradient(value.sum(), own).nan_to_num(0, 0, 0)
        count = ((margins > 0) & chosen).sum((1, 2)).to(value)
        parts.append(Lead(value.detach().nan_to_num(-math.inf, None, -math.inf), gradient, count))
    return Lead(*map(torch.cat, zip(*parts, strict=True)))


def lead_along(gates: Gates, route: Route, points: Tensor, indices: Sequence[int]) -> Lead:
    """Return the lead of the switch that is furthest behind, in units of its scale."""
    leads = []
    for switch in route:
        units = switch.units.expand(len(points), -1)
        value, gradient, count = lead_of(gates, switch.gate, units, switch.scale, points, indices)
        leads.append(Lead(value / switch.scale, gradient / switch.scale, count))
    if len(leads) == 1:
        return leads[0]
    values, gradients, counts = map(torch.stack, zip(*leads, strict=True))
    missed = values.isinf()
    shares = (-values / _BLEND).where(~missed, -math.inf).softmax(0).nan_to_num()
    gradient = (shares.reshape(*shares.shape, *[1] * (points.ndim - 1)) * gradients).sum(0)
    # Reaching one more of the gates counts for more than any margin.
    value = values.where(~missed, math.inf).amin(0).where(~missed.all(0), -math.inf)
    return Lead(value - 10 * missed.sum(0), gradient, counts.amin(0))

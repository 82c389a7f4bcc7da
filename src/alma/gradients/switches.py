"""Measure how near an input is to flipping a switch, which is a set of units of one branch.

A switch's *lead* is a soft maximum of its margins. It is negative until the switch flips.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from alma.gradients.branches import Branch, Branches
from alma.gradients.trials import input_gradient

_BLEND = 0.1
"""The temperature of the soft minimum over a route's switches. Those within about this share of
their scale of the one furthest from flipping also contribute to the gradient."""
_SOFTNESS = 1 / 8
"""The temperature of the soft maximum over one switch's margins, as a share of its scale."""


class Lead(NamedTuple):
    """For each row: the soft maximum of the margins, its gradient with respect to the input, and
    how many of the margins are positive, and so have flipped."""

    value: Tensor
    gradient: Tensor
    flipped: Tensor


@dataclass(frozen=True, eq=False)
class Switch:
    branch: Branch
    units: Tensor
    """Which of the branch's units belong to it."""
    scale: float
    """About how far a legal change can move its margin."""
    exact: bool
    """Whether it is one margin, so that it flips just where its lead passes 0."""
    decides: bool = True
    """True for a discrete decision, such as a comparison or a router's choice. False for one
    inactive unit of a wide layer, whose other units carry the signal already."""


Route = tuple[Switch, ...]
"""Switches to flip together. A later one may be reached only through an earlier one."""


def lead_along(
    branches: Branches, routes: Sequence[Route], points: Tensor, indices: Sequence[int]
) -> Lead:
    """Return how near each row is to flipping all the switches of its own route, from one pass.

    The value is −∞ where the pass reaches none of their operations.
    """
    parts = []
    for rows in branches.parts(len(points)):
        own, taken = points[rows].clone().requires_grad_(), routes[rows]
        groups: dict[Route, list[int]] = {}
        for row, route in enumerate(taken):
            groups.setdefault(route, []).append(row)
        read = branches.margins([s.branch for route in groups for s in route], own, indices[rows])
        value, flipped = own.new_zeros(len(own)), own.new_zeros(len(own))
        climbed = own.new_zeros(())
        for route, some in groups.items():
            leads = (_lead(switch, read.get(switch.branch.address), own, some) for switch in route)
            values, counts = map(torch.stack, zip(*leads, strict=True))
            value[some], blend = _furthest_behind(values)
            flipped[some], climbed = counts.amin(0), climbed + blend
        parts.append(Lead(value, input_gradient(climbed, own).nan_to_num(0, 0, 0), flipped))
    return Lead(*map(torch.cat, zip(*parts, strict=True)))


def _lead(
    switch: Switch, margins: Tensor | None, points: Tensor, rows: list[int]
) -> tuple[Tensor, Tensor]:
    """Return a switch's lead in units of its scale, and how many of its values have flipped."""
    if margins is None:
        return points.new_full((len(rows),), -math.inf), points.new_zeros(len(rows))
    chosen = margins[rows][:, switch.units].to(points.dtype)
    value = chosen / (_SOFTNESS * switch.scale)
    # Pushing a jump further past its threshold changes nothing, so favour those not yet over.
    if switch.branch.kind == "jump" and chosen[0].numel() > 1:
        value = logsigmoid(value)
    return _SOFTNESS * value.logsumexp((1, 2)), (chosen > 0).sum((1, 2)).to(value)


def _furthest_behind(leads: Tensor) -> tuple[Tensor, Tensor]:
    """From switches × rows, return each row's least lead, and a blend of the leads to climb."""
    values = leads.detach().nan_to_num(-math.inf, None, -math.inf)
    missed = values.isinf()
    shares = (-values / _BLEND).where(~missed, -math.inf).softmax(0).nan_to_num()
    least = values.where(~missed, math.inf).amin(0).where(~missed.all(0), -math.inf)
    # Reaching one more of the branches counts for more than any margin.
    return least - 10 * missed.sum(0), (shares * leads.where(~missed, 0)).sum()

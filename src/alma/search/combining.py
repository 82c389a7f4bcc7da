"""Flip as many switches at once as pays. The pilot's routes have only one or two."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from alma.gradients.gates import Gates
from alma.gradients.switches import Route
from alma.rows import marked
from alma.search.batch import PerInput
from alma.search.crossing import Crossing, cross

_CLEAR_GAIN = 0.01
"""The share by which one more switch must raise the gain on arrival."""


def combined(
    gates: Gates, batch: PerInput, routes: Sequence[Route], arrivals: Tensor
) -> tuple[list[Route], Crossing, Tensor]:
    """Add to each row's best exact route every switch that raises its gain on arrival.

    `arrivals` is routes × rows. Returns each row's route, its way over, and its gain there, which
    is −∞ if nothing was added.
    """
    exact = [all(switch.exact for switch in route) for route in routes]
    arrivals = arrivals.where(torch.tensor(exact, device=arrivals.device)[:, None], -math.inf)
    gain, best = arrivals.max(0)
    grown = [routes[number] for number in best.tolist()]
    delta, normal = torch.zeros_like(batch.inputs), torch.zeros_like(batch.inputs)
    over = torch.zeros_like(gain, dtype=torch.bool)
    for route, arrival in zip(routes, arrivals, strict=True):
        rows = [row for row in marked(arrival > -math.inf).tolist() if route[0] not in grown[row]]
        if len(route) > 1 or not rows:
            continue
        own, longer = best.new_tensor(rows), [grown[row] + route for row in rows]
        part = batch.select(own)
        crossing = cross(gates, longer, part)
        now = part.judge(crossing.delta)
        better = crossing.over & (now > gain[own] + _CLEAR_GAIN * gain[own].abs())
        for place in marked(better).tolist():
            grown[rows[place]] = longer[place]
        own = own[better]
        delta[own], normal[own] = crossing.delta[better], crossing.normal[better]
        gain[own], over[own] = now[better], True
    return grown, Crossing(delta, over, normal), gain.where(over, -math.inf)

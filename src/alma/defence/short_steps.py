"""Optimisers for an attack of three to six steps, which is too short for `SignSteps` to adapt."""

import math

import torch
from torch import Tensor

from alma.problem.threats.region import Region
from alma.rows import row_max, spread


class PowerSteps:
    """Replace δ by its own gradient.

    Near the clean input the damage is ‖Jδ‖, so that finds the leading singular direction far
    sooner than adding to δ does.
    """

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        direction = region.norm.rescaled(gradient)
        alive = spread(row_max(direction.abs()) > 0, delta)
        return torch.where(alive, 3 * (1 + done) * region.reach * direction, delta)


class ShrinkingSteps:
    """Sign steps that fall from 1.5 to 0.1 times eps, for a goal with a direction."""

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        size = 0.1 + 0.7 * (1 + math.cos(math.pi * done))
        return delta + size * region.reach * region.norm.steepest(gradient)

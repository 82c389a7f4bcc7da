"""Ways to step along a gradient, for each row by itself. No step waits for the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from alma.problem.threats.region import Region
from alma.rows import row_sum, spread

_TINY = 1e-30
_ROUGH, _STEADY = 0.15, 0.9
"""Cosines between successive gradients. Below the first, `SignSteps` uses momentum alone, and above
the second a power iteration alone. In between, it blends the two."""
_FIRST_ROUGH, _FIRST_STEADY, _LAST_SHARE = 1.2, 2.0, 0.025
"""The size of the first step in multiples of eps, where gradients disagree and where they agree,
and the size of the last step as a share of the first."""
_MOMENTUM = 0.75
_EXTRAPOLATION, _SHIFT, _FADED = 0.6, 0.9, 0.6
"""How far `SignSteps` extrapolates the gradient, how much of the gradient's part along δ it
removes, and the share of a run by which both have faded to zero."""


class Optimizer(Protocol):
    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        """Return the next point, before projection. `done` is the share of the run that is over."""


def _cosine(first: float, last: float, done: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2


@dataclass
class SignSteps:
    """Sign steps that shrink to almost nothing, and follow how far successive gradients agree.

    Where they disagree, as in a deep VAE, one says little, and momentum averages them. Where they
    agree, the damage is about ‖Jδ‖ and the steps are a power iteration. An autoencoder passes many
    directions almost equally, so that stalls unless it is shifted: the part of the gradient along
    δ is taken out, and the rest is extrapolated. Both fade, so that the run ends at a true maximum.
    """

    scale: float = 1.0
    """A factor on the size of the steps, which at 1 cross the whole region at first."""
    _last: Tensor | None = field(default=None, init=False)
    _agreement: Tensor | None = field(default=None, init=False)
    _velocity: Tensor | float = field(default=0.0, init=False)

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        gradient = region.norm.rescaled(gradient)
        last = gradient if self._last is None else self._last
        steady = self._steadiness(gradient)
        early = steady * max(0.0, 1 - done / _FADED)
        position = region.in_reaches(delta)
        along = _dot(gradient, position) / (_dot(position, position) + _TINY)
        pull = torch.addcmul(gradient, _EXTRAPOLATION * early, gradient - last)
        pull.addcmul_(_SHIFT * early * along.clamp(min=0), position, value=-1)
        self._velocity = pull.add_(_MOMENTUM * (1 - steady) * self._velocity)
        self._last = gradient
        first = self.scale * (_FIRST_ROUGH + (_FIRST_STEADY - _FIRST_ROUGH) * steady)
        size = first * (1 - (1 - _LAST_SHARE) * done)
        return torch.addcmul(delta, size * region.reach, region.norm.steepest(self._velocity))

    def _steadiness(self, gradient: Tensor) -> Tensor:
        """Return for each row how far its recent gradients have agreed, from 0 to 1."""
        if self._last is None:
            return spread(gradient.new_full((len(gradient),), 0.5), gradient)
        lengths = (_dot(gradient, gradient) * _dot(self._last, self._last)).sqrt()
        cosine = _dot(gradient, self._last) / (lengths + _TINY)
        self._agreement = cosine if self._agreement is None else self._agreement.lerp(cosine, 0.4)
        return ((self._agreement - _ROUGH) / (_STEADY - _ROUGH)).clamp(0, 1)


@dataclass
class Momentum:
    """Heavy-ball ascent on gradients of equal length."""

    scale: float = 1.0
    _velocity: Tensor | float = 0.0

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        self._velocity = 0.8 * self._velocity + region.norm.rescaled(gradient)
        return delta + _cosine(0.5 * self.scale, 0, done) * region.reach * self._velocity


@dataclass
class Adam:
    """Adam (Kingma and Ba, 2015), with a rate that follows eps and decays by cosine.

    Under L2 the second moment is shared by a row's entries: scaling each by itself would lead to
    a corner, and not to the optimum on the sphere.
    """

    scale: float = 1.0
    rate: float = 1.0
    momentum: float = 0.9
    _mean: Tensor | float = field(default=0.0, init=False)
    _square: Tensor | float = field(default=0.0, init=False)
    _count: int = field(default=0, init=False)

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        # Objectives differ in scale by many orders of magnitude; Adam's 1e-8 must not matter.
        gradient = region.norm.rescaled(gradient)
        self._count += 1
        mean = self._mean = self.momentum * self._mean + (1 - self.momentum) * gradient
        square = self._square = 0.999 * self._square + 0.001 * region.norm.energy(gradient)
        root = (square / (1 - 0.999**self._count)).sqrt()
        direction = mean / (1 - self.momentum**self._count) / (root + 1e-8)
        return delta + _cosine(self.scale * self.rate, 0, done) * region.reach * direction


@dataclass
class LBFGS:
    """The two-loop recursion (Nocedal, 1980) per row, with scheduled steps and no line search."""

    scale: float = 1.0
    _pairs: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    _last: tuple[Tensor, Tensor] | None = None

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        if self._last is not None:
            moved, fall = delta - self._last[0], self._last[1] - gradient
            curvature, change = _dot(moved, fall), _dot(fall, fall)
            # Damage is mostly convex; a pair without concave curvature would point downhill.
            concave = curvature > 1e-3 * (_dot(moved, moved) * change).sqrt()
            # Near the optimum, two gradients differ by their rounding alone.
            concave &= change > 1e-6 * _dot(gradient, gradient)
            self._pairs = [*self._pairs[-9:], (moved, fall, torch.where(concave, 1 / curvature, 0))]
        self._last = delta, gradient
        direction = region.norm.rescaled(self._newton(gradient).nan_to_num(0, 0, 0))
        return delta + _cosine(2 * self.scale, 0, done) * region.reach * direction

    def _newton(self, gradient: Tensor) -> Tensor:
        direction, shares, scale = gradient, [], torch.ones_like(_dot(gradient, gradient))
        for moved, fall, weight in reversed(self._pairs):
            shares.append(weight * _dot(moved, direction))
            direction = direction - shares[-1] * fall
        for _, fall, weight in self._pairs:
            scale = torch.where(weight > 0, 1 / (weight * _dot(fall, fall)), scale)
        direction = scale * direction
        for (moved, fall, weight), share in zip(self._pairs, reversed(shares), strict=True):
            direction = direction + (share - weight * _dot(fall, direction)) * moved
        return direction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return spread(row_sum(a * b), a)


OPTIMIZERS: dict[str, Callable[[float], Optimizer]] = {
    "sign": SignSteps,
    "adam": Adam,
    "momentum": Momentum,
    "lbfgs": LBFGS,
}
"""Each is made from a factor on the size of its steps."""

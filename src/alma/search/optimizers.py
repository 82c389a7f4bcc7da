"""Maximise a loss over a region, one independent problem per row. No step waits for the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from alma.rows import row_max, row_sum, spread
from alma.threats.region import Region

Slope = Callable[[Tensor, float], tuple[Tensor | None, Tensor]]
"""From a point and the share of the run that is done: its score, if exact, and its gradient."""


class Optimizer(Protocol):
    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        """Return the next point, before projection."""


@dataclass(frozen=True)
class Best:
    """The best point of each row so far."""

    delta: Tensor
    score: Tensor

    def keep(self, delta: Tensor, score: Tensor) -> "Best":
        better = score > self.score
        return Best(
            torch.where(spread(better, delta), delta, self.delta), torch.maximum(score, self.score)
        )


def climb(
    slope: Slope,
    judge: Callable[[Tensor], Tensor],
    region: Region,
    start: Tensor,
    optimizer: Optimizer,
    steps: int,
    relaxed: float = 0.5,
) -> Best:
    """Take `steps` projected steps, and return the best of the scored points and the last one.

    Whole increments are ignored for the `relaxed` share of the run. Then switches are rounded and
    held, so that the other values can make up for that.
    """
    delta, free = start, None
    best = Best(start, start.new_full((len(start),), -math.inf))
    for step in range(steps):
        done, point = step / steps, delta
        if region.switches is not None and done >= relaxed:
            point, free = region.legal(delta), region.free_once_rounded
        score, gradient = slope(point, done)
        if score is not None:
            best = best.keep(point, score)
        gradient = region.followed(gradient.nan_to_num(0, 0, 0))
        moved = optimizer.step(region, delta, gradient, done)
        delta = region.project(moved if free is None else torch.where(free, moved, point))
    delta = region.legal(delta) if region.is_discrete else delta
    return best.keep(delta, judge(delta))


def _cosine(first: float, last: float, done: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2


@dataclass
class SignSteps:
    """A power iteration for the first `power` of the run, then sign steps that decay by cosine.

    Near the clean input the damage is ‖Jδ‖, so replacing δ by its own gradient finds the leading
    singular direction far sooner than adding to it. Sizes are multiples of eps.
    `power_momentum` and `momentum` average a rough gradient in the two parts.
    """

    power: float = 0.0
    gains: tuple[float, float] = (2.0, 4.0)
    sizes: tuple[float, float] = (2.0, 0.0)
    power_momentum: float = 0.0
    momentum: float = 0.0
    _memory: Tensor | None = field(default=None, init=False)

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        gradient = region.norm.rescaled(gradient)
        if done >= self.power:
            size = _cosine(*self.sizes, (done - self.power) / (1 - self.power))
            direction = region.norm.steepest(self._smoothed(gradient, self.momentum))
            return delta + size * region.reach * direction
        gain = self.gains[0] + (self.gains[1] - self.gains[0]) * done / self.power
        direction = region.norm.rescaled(self._smoothed(gradient, self.power_momentum))
        alive = spread(row_max(direction.abs()) > 0, delta)
        return torch.where(alive, gain * region.reach * direction, delta)

    def scaled(self, factor: float) -> "SignSteps":
        """Return a fresh optimizer whose sign steps are `factor` times as long."""
        return replace(self, sizes=(factor * self.sizes[0], factor * self.sizes[1]))

    def _smoothed(self, gradient: Tensor, momentum: float) -> Tensor:
        mixed = gradient if self._memory is None else gradient.add(self._memory, alpha=momentum)
        self._memory = mixed
        return mixed


@dataclass
class PowerSteps:
    """For a smooth model: a power iteration that blends into sign steps, with no break between.

    Replacing δ by its own gradient finds the leading direction of ‖Jδ‖ in a few steps. Later steps
    add to δ and follow ever more only the gradient's sign, which takes faint entries to a corner.
    """

    size: float = 2.2
    """Just over the width of the box, so that a typical entry can cross it in one step."""
    _last: Tensor | float = field(default=0.0, init=False)

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        kept, settled = _ramp(done, 0.4, 0.8), _ramp(done, 0.6, 1.0)
        gradient = region.norm.rescaled(gradient)
        # Early on, extrapolating speeds the iteration up. At the end, averaging steadies the signs.
        mixed, self._last = gradient.add(self._last, alpha=done**2 - 0.5), gradient
        direction = region.norm.flattened(mixed, 0.7 * (1 - settled))
        alive = spread(row_max(gradient.abs()) > 0, delta).to(delta)
        step = alive * self.size * (1 - 0.8 * settled) * region.reach
        return torch.addcmul((1 - alive * (1 - kept)) * delta, step, direction)

    def scaled(self, factor: float) -> "PowerSteps":
        return replace(self, size=factor * self.size)


def _ramp(done: float, start: float, end: float) -> float:
    return min(max((done - start) / (end - start), 0.0), 1.0)


@dataclass
class Momentum:
    """Heavy-ball ascent on gradients of equal length."""

    _velocity: Tensor | float = 0.0

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        self._velocity = 0.8 * self._velocity + region.norm.rescaled(gradient)
        return delta + _cosine(0.5, 0, done) * region.reach * self._velocity


@dataclass
class Adam:
    """Adam (Kingma and Ba, 2015), with a rate that follows eps and decays by cosine.

    Under L2 the second moment is shared by a row's entries: scaling each by itself would lead to
    a corner, and not to the optimum on the sphere.
    """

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
        return delta + _cosine(self.rate, 0, done) * region.reach * direction

    def scaled(self, factor: float) -> "Adam":
        return replace(self, rate=factor * self.rate)


@dataclass
class LBFGS:
    """The two-loop recursion (Nocedal, 1980) per row, with scheduled steps and no line search."""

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
        return delta + _cosine(2.0, 0, done) * region.reach * direction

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


OPTIMIZERS: dict[str, Callable[[], Optimizer]] = {
    "sign": SignSteps,
    "adam": Adam,
    "momentum": Momentum,
    "lbfgs": LBFGS,
}

"""One run of projected steps, from one start for each row."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.problem.problem import WON
from alma.problem.threats.region import Region
from alma.rows import generator_for, marked
from alma.search.batch import Batch
from alma.search.best import Best
from alma.search.losses import Loss, mean_shift
from alma.search.steppers import Optimizer

_FIRST_WIDTH, _LAST_WIDTH = 5.0, 0.5
"""The surrogates' width at the start and at the end of a climb. See `narrowing`."""
HARD = 0.7
"""The share of a climb after which its values are exact: not relaxed, and in full precision."""
JITTER = 0.2
"""An averaged gradient is taken at a random point nearby: each value moves by up to this share of
the way to the opposite point of the region (`Region.mirror`)."""
_WORTH_DROPPING = 0.2
"""The share of the running rows that must have crossed the threshold before the batch is rebuilt
without them."""
_LOOK_EVERY = 8
"""Steps between checks for finished rows on an accelerator, where each check forces a sync."""


def narrowing(done: float) -> float:
    """Return the surrogates' width during a climb, in multiples of the movement under noise."""
    return _FIRST_WIDTH * (_LAST_WIDTH / _FIRST_WIDTH) ** done


def softness(done: float) -> float:
    return max(0.0, 1 - done / HARD)


def jittered(region: Region, delta: Tensor, most: float, *seed: object) -> Tensor:
    noise = torch.rand(delta.shape[1:], generator=generator_for("jitter", *seed)).to(delta)
    return delta.lerp(region.mirror(delta), most * noise)


def stepped(
    region: Region,
    optimizer: Optimizer,
    delta: Tensor,
    done: float,
    gradient_at: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the next point.

    The threat's increments are ignored for the first half of a run. Then the values with few
    levels, such as on/off columns, are rounded and frozen, so that the others can make up for the
    rounding.
    """
    rounds = region.coarse is not None and done >= 0.5
    point = region.legal(delta) if rounds else delta
    gradient = region.followed(gradient_at(point).nan_to_num(0, 0, 0))
    moved = region.steered(delta, optimizer.step(region, delta, gradient, done), gradient)
    return region.project(torch.where(region.free_once_rounded, moved, point) if rounds else moved)


@dataclass
class Climb:
    """Projected gradient ascent from one start for each row.

    It can be paused or cut short, since `best` and `delta` are always up to date.
    """

    batch: Batch
    loss: Loss
    optimizer: Optimizer
    best: Best
    """Each row's best point so far. The climb starts from the one that it is given."""
    steps: int
    widths: Tensor
    label: object
    """Tells this climb's random draws from another's."""
    relaxed: bool = False
    opening: bool = False

    def __post_init__(self) -> None:
        self.delta, self.taken = self.best.delta, 0
        self._running: Tensor | None = None
        self._part, self._is_scored = self.batch, False

    def run(self) -> Best:
        """Take the steps that are left, and judge the point that they reach."""
        self._step_to(self.steps)
        return self.judged()

    def early_gain(self, steps: int) -> Tensor:
        """Return the best gain after so many steps. It costs a pass only if no step gives one."""
        self._step_to(min(steps + 1, self.steps))  # a step scores the point that it starts from
        return (self.best if self._is_scored else self.judged()).gain

    def _step_to(self, steps: int) -> None:
        while self.taken < steps and self._goes_on():
            self.step()

    def step(self) -> Tensor:
        done = self.taken / self.steps
        self.delta = stepped(self.batch.region, self.optimizer, self.delta, done, self._gradient)
        self.taken += 1
        return self.delta

    def judged(self) -> Best:
        region = self.batch.region
        if self._running is None or len(self._running):
            point = region.legal(self.delta) if region.is_discrete else self.delta
            self._keep(point, self._part.judge(self._of_running(point)))
        return self.best

    def _gradient(self, point: Tensor) -> Tensor:
        done, loss, draw = self.taken / self.steps, self.loss, (self.label, self.taken)
        widths = self._of_running(self.widths) * narrowing(done)
        relaxation = Relaxation(widths, softness(done) if self.relaxed else 0.0)
        if self.opening and self.taken == 0 and self.steps >= 4:
            loss = replace(loss, value=mean_shift)
        if loss.averaged:
            point = jittered(self.batch.region, point, JITTER, draw)
        own = self._of_running(point)
        gain, gradient = self._part.slope(own, loss, relaxation, draw, coarse=done < HARD)
        self._is_scored = gain is not None and not loss.averaged
        if gain is not None and self._is_scored:
            self._keep(point, gain)
        if self._running is None:
            return gradient
        return torch.zeros_like(point).index_copy_(0, self._running, gradient)

    def _of_running(self, values: Tensor) -> Tensor:
        return values if self._running is None else values[self._running]

    def _keep(self, point: Tensor, gain: Tensor) -> None:
        if self._running is not None:
            gain = self.best.gain.index_copy(0, self._running, gain.to(self.best.gain))
        self.best = self.best.keep(point, gain)

    def _goes_on(self) -> bool:
        """Leave out the rows that have crossed their threshold, and say whether any are left."""
        if not self.batch.stops or not (self.delta.is_cpu or self.taken % _LOOK_EVERY == 0):
            return True
        left, before = marked(self.best.gain < WON), len(self._part.region.low)
        if len(left) <= (1 - _WORTH_DROPPING) * before:
            self._running = left
            self._part = self.batch.select(left) if len(left) else self._part
        return len(left) > 0

"""Searches for a gradient that swings faster than the changes that matter."""

import itertools

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.rows import generator_for
from alma.search.batch import Batch
from alma.search.losses import Loss
from alma.search.optimizers import Best, SignSteps, climb

_JITTER = 0.2
"""How far each value is moved at most, as a share of the way to its mirror image."""
_FINE_STEPS = 30
"""Together they can move a value by over half of eps, which spans a ripple."""


def _gradient(batch: Batch, loss: Loss, delta: Tensor) -> tuple[Tensor | None, Tensor]:
    return batch.slope(delta, loss, Relaxation.even(delta), False)


def _jittered(delta: Tensor, towards: Tensor, share: float, *seed: object) -> Tensor:
    noise = torch.rand(delta.shape[1:], generator=generator_for(*seed)).to(delta)
    return delta.lerp(towards, share * noise)


def is_erratic(batch: Batch, loss: Loss, delta: Tensor) -> bool:
    """Whether the gradient has little in common with the one a tenth of eps away."""
    points = delta, _jittered(delta, batch.region.mirror(delta), 0.1, "erratic")
    here, beside = (_gradient(batch, loss, point)[1].flatten(1) for point in points)
    return bool(here.any() and torch.cosine_similarity(here, beside, 1, 1e-30).median() < 0.6)


def averaged(batch: Batch, loss: Loss, steps: int, seed: int) -> Best:
    """Climb a running mean of the gradients at random points near each step's."""
    draws, region = itertools.count(), batch.region

    def slope(delta: Tensor, done: float) -> tuple[None, Tensor]:
        point = _jittered(delta, region.mirror(delta), _JITTER, seed, "jitter", next(draws))
        return None, _gradient(batch, loss, point)[1]

    optimizer = SignSteps(sizes=(0.5, 0.05), momentum=max(1 - 5 / steps, 0.5))
    start = region.random(generator_for(seed, "averaged"))
    return climb(slope, batch.judge, region, start, optimizer, steps)


def polished(batch: Batch, loss: Loss, start: Tensor) -> Best:
    """Take each value to the top of its own ripple, by steps that are shorter than one."""
    optimizer, slope = SignSteps(sizes=(0.04, 0.002)), lambda at, _: _gradient(batch, loss, at)
    return climb(slope, batch.judge, batch.region, start, optimizer, _FINE_STEPS)

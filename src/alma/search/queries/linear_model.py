"""Measure a model's slopes around a point, and stand in for it with that linear model."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.problem.threats.region import Region
from alma.search.batch import StepCosts
from alma.search.losses import Loss
from alma.search.queries.asking import Asker


@dataclass
class LinearModel:
    """A `Batch` that costs no queries. Its gain is the goal's loss, on the predicted answer."""

    asker: Asker
    region: Region
    point: Tensor
    answer: Tensor
    """The real one, at `point`."""
    cells: Tensor
    weights: Tensor
    """What turns a value's change into its part of its cell's move."""
    slopes: Tensor
    """Rows × cells × the answer's values."""
    stops: bool = False

    @property
    def costs(self) -> StepCosts:
        return StepCosts(1, 0.5)

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, draw: object, coarse: bool = False
    ) -> tuple[Tensor | None, Tensor]:
        with torch.enable_grad():
            moved = delta.detach().requires_grad_()
            value = self._loss(moved)
            (gradient,) = torch.autograd.grad(value.sum(), moved)
        gain = value.detach().nan_to_num(-math.inf)
        if self.region.is_discrete:
            gain = gain.where(self.region.allows(delta), -math.inf)
        return gain, gradient

    @torch.no_grad()
    def judge(self, delta: Tensor) -> Tensor:
        return self._loss(delta).nan_to_num(-math.inf)

    def noise(self, *label: object) -> Tensor:
        return self.asker.batch.noise(*label)

    def select(self, rows: Tensor) -> "LinearModel":
        asker = self.asker.select(rows)
        parts = self.point[rows], self.answer[rows], self.cells, self.weights[rows]
        return LinearModel(asker, self.region.select(rows), *parts, self.slopes[rows])

    def within(self, region: Region) -> "LinearModel":
        return replace(self, region=region)

    def _loss(self, delta: Tensor) -> Tensor:
        moves = (delta - self.point).flatten(1) * self.weights
        change = self.asker.predicted(self.slopes, self.cells, moves)
        return self.asker.loss(delta, self.answer + change)


def measured(
    asker: Asker, point: Tensor, cells: Tensor, share: float, draws: torch.Generator
) -> LinearModel:
    """Spend a query for each cell, and two more. A probe moves by `share` of a full step.

    Every probe moves all the cells, in orthogonal patterns. One that moved a single value would
    be lost in the rounding of a quantised model.
    """
    region = asker.batch.region
    low, high = region.box
    full = (region.reach * region.norm.steepest(torch.ones_like(low))).minimum((high - low) / 2)
    cells = cells.to(low.device)
    step = share * full * (cells >= 0).reshape(low.shape[1:])
    # Drawn inwards, so that the model is asked only about values that it may really get.
    centre = point.maximum(low + step).minimum(high - step)
    cells = cells.clamp(min=0)
    patterns = _orthogonal_patterns(int(cells.max()) + 1, draws).to(low)
    base = asker.answer(centre)
    changes = base.new_empty(len(base), len(patterns), base.shape[1])
    for number, pattern in enumerate(patterns):
        probe = centre + step * pattern[cells].reshape(low.shape[1:])
        changes[:, number] = asker.answer(probe) - base
    slopes = (patterns / patterns.square().sum(1, keepdim=True)).T @ changes.nan_to_num_(0, 0, 0)
    moving = (step > 0).flatten(1).to(low)
    weights = (moving / (step.flatten(1) * asker.members(cells, moving))).nan_to_num(0, 0, 0)
    return LinearModel(asker, region, point, asker.answer(point), cells, weights, slopes)


def _orthogonal_patterns(count: int, draws: torch.Generator) -> Tensor:
    """Return the cosine basis, with random signs that turn the model's curvature into noise."""
    places = torch.arange(count, dtype=torch.float64)
    basis = torch.cos(math.pi * places[:, None] * (places + 0.5) / count)
    of_rows, of_columns = torch.randn(2, count, generator=draws).sign()
    return of_rows[:, None] * basis * of_columns

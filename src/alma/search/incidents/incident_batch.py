"""What a search sees of some incidents: one change for each reading, and each series' peak."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.gradients.trials import input_gradient
from alma.model import Trace, Wanted
from alma.problem.incident_problem import IncidentProblem
from alma.problem.sliding import Sliding
from alma.problem.threats.region import Region
from alma.rows import normal_rows
from alma.search.batch import StepCosts, step_costs
from alma.search.losses import Loss

_FOCUS, _LEAST_FOCUS = 0.3, 0.01
"""The loss is a soft maximum of the series. Its width is the first share of the way that the peak
has still to go, plus the second share of the threshold."""


@dataclass
class IncidentBatch:
    problem: IncidentProblem
    sliding: Sliding
    inputs: Tensor
    seed: int
    judging_draws: int
    region: Region
    watched: Tensor
    """How many of each incident's windows may raise an alarm that counts."""
    clean_series: Tensor | None = None

    def __post_init__(self) -> None:
        self._rule, self.noisy = self.problem.goal.rule, self.problem.tracer.random
        self._is_inexact = self.problem.tracer.model.is_inexact
        self.stops = not self.noisy
        if self.clean_series is None:
            self.clean_series = self.series(torch.zeros_like(self.inputs))

    @property
    def indices(self) -> Sequence[int]:
        return self.sliding.indices

    @property
    def costs(self) -> StepCosts:
        return step_costs(self.problem.tracer, self.judging_draws)

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, draw: object, coarse: bool = False
    ) -> tuple[Tensor | None, Tensor]:
        sliding, attacked, draw = self.sliding, self.inputs + delta, (self.seed, "search", draw)
        rows, marks, scores = sliding.rows(attacked), self._marks, None
        # Each window's weight depends on all the scores, so with several passes those come first.
        if int(marks.sum()) > sliding.size:
            scores = sliding.scores(attacked, marks, draw, served=False)
            weights = self._weights(scores)
            marks = marks & (weights != 0)
        total = torch.zeros_like(rows)
        for numbers in sliding.in_passes(marks):
            own = replace(relaxation, widths=relaxation.widths[numbers // marks.shape[1]])

            def run(
                x: Tensor, wanted: Wanted, seeds: Sequence[int], own: Relaxation = own
            ) -> Trace:
                if loss.repairs:
                    return loss.repairs.trace(sliding.tracer, x, wanted, seeds, own)
                return sliding.tracer.trace(x, wanted, seeds)

            windows = sliding.windows(rows, numbers).requires_grad_()
            found = sliding.run(windows, numbers, draw, False, run)
            if scores is None:
                scores = rows.new_zeros(marks.numel()).index_copy_(0, numbers, found.score.detach())
                weights = self._weights(scores := scores.view(marks.shape))
            value = (weights.flatten()[numbers] * found.loss).sum()
            sliding.add(total, numbers, input_gradient(value, windows).nan_to_num(0, 0, 0))
        assert scores is not None
        if self.noisy or (loss.repairs and relaxation.softness):
            return None, sliding.own_part(total)
        gain = self.judge(delta) if self._is_inexact else self._gain(self._series_of(scores))
        if self.region.is_discrete:
            gain = gain.where(self.region.allows(delta), -math.inf)
        return gain, sliding.own_part(total)

    def judge(self, delta: Tensor) -> Tensor:
        draws = range(self.judging_draws if self.noisy else 1)
        return torch.stack([self._gain(self.series(delta, draw)) for draw in draws]).mean(0)

    def scores(self, delta: Tensor, draw: int = 0) -> Tensor:
        label = self.seed, "judge", draw
        return self.sliding.scores(self.inputs + delta, self._marks, label, self._is_inexact)

    def series(self, delta: Tensor, draw: int = 0) -> Tensor:
        return self._series_of(self.scores(delta, draw))

    def loss_of(self, scores: Tensor) -> Tensor:
        """Return a value for each incident, whose gradient is the one that `slope` follows."""
        pull = self.problem.goal.sign * (self._weights(scores.detach()) * scores).sum(1)
        return self._gain(self._series_of(scores.detach())) + (pull - pull.detach())

    def gap(self, gain: Tensor) -> Tensor:
        """Return how far from the threshold the peak still is, at this gain."""
        assert self.clean_series is not None and self.problem.goal.threshold is not None
        whole = (self.clean_series.amax(1) - self.problem.goal.threshold).abs()
        return (1 - gain).clamp(min=0) * whole

    def noise(self, *label: object) -> Tensor:
        return normal_rows(self.inputs.shape[1:], self.indices, self.seed, *label).to(self.inputs)

    def select(self, rows: Tensor) -> "IncidentBatch":
        parts = {name: getattr(self, name)[rows] for name in ("inputs", "watched", "clean_series")}
        own = {"sliding": self.sliding.select(rows), "region": self.region.select(rows)}
        return replace(self, **parts, **own)  # type: ignore[arg-type]

    def within(self, region: Region) -> "IncidentBatch":
        narrower = copy.copy(self)
        narrower.region = region
        return narrower

    def up_to(self, windows: Tensor) -> "IncidentBatch":
        """Return the batch in which only alarms in each incident's first `windows` count."""
        assert self.clean_series is not None
        clean = self.clean_series.where(self.sliding.first(windows), -math.inf)
        return replace(self, watched=windows, clean_series=clean)

    @cached_property
    def _marks(self) -> Tensor:
        # A rule of the user's own may read any of the scores.
        return self.sliding.first(self.watched if self._rule.span else self.sliding.counts)

    def _series_of(self, scores: Tensor) -> Tensor:
        series = self._rule.series(scores, self.sliding.counts)
        return series.where(self.sliding.first(self.watched), -math.inf)

    def _gain(self, series: Tensor) -> Tensor:
        assert self.clean_series is not None
        # A random model must be pushed well past the threshold, to stay there on other draws.
        judged = self.problem.goal if self.noisy else self.problem
        return judged.gain(series.amax(1), self.clean_series.amax(1))

    @torch.no_grad()
    def _weights(self, scores: Tensor) -> Tensor:
        series, threshold = self._series_of(scores), self.problem.goal.threshold
        assert threshold is not None
        left = (series.amax(1, keepdim=True) - threshold).abs()
        width = _FOCUS * left + _LEAST_FOCUS * abs(threshold) + 1e-30
        weights = (series / width).softmax(1).nan_to_num(0)
        return self._rule.shares(scores, self.sliding.counts, weights)

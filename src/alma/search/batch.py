"""What a search sees of one batch: a gradient for each loss, and a gain for each point."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.gradients.trials import input_gradient
from alma.model import Trace, Tracer, Wanted
from alma.model.execution import Execution
from alma.model.memory import recomputed
from alma.problem.goals.goal import Clean
from alma.problem.problem import Problem
from alma.problem.threats.region import Region
from alma.rows import derive_seed, normal_rows
from alma.search.losses import Loss


class StepCosts(NamedTuple):
    """What one call of `Batch.slope` and one of `Batch.judge` cost, in steps for each row."""

    slope: float
    judge: float


def step_costs(tracer: Tracer, judging_draws: int) -> StepCosts:
    if tracer.random:  # each new draw needs a clean pass of its own
        return StepCosts(1.5, judging_draws / 2)
    return StepCosts(1.5 if tracer.model.is_inexact else 1, 0.5)


class Batch(Protocol):
    """All that a search needs to know. A perturbation has a row for each row of the region."""

    region: Region
    stops: bool
    """Whether a row whose gain is `WON` is finished."""

    @property
    def costs(self) -> StepCosts: ...

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, draw: object, coarse: bool = False
    ) -> tuple[Tensor | None, Tensor]:
        """Return the exact gain, if this pass gives it, and the gradient.

        `draw` decides a random model's noise, and `coarse` allows a lower precision.
        """

    def judge(self, delta: Tensor) -> Tensor:
        """Return the gain of each row of a legal perturbation."""

    def noise(self, *label: object) -> Tensor:
        """Return normal noise for each row, seeded by the input's index so that batching cannot
        change it."""

    def select(self, rows: Tensor) -> "Batch": ...

    def within(self, region: Region) -> "Batch": ...


@dataclass
class PerInput:
    """One perturbation for each input. Clean passes are computed once, and kept."""

    problem: Problem
    execution: Execution
    inputs: Tensor
    indices: Sequence[int]
    seed: int
    judging_draws: int
    """How many fixed draws of a random model decide between two points."""
    region: Region
    shared: bool = False
    """Whether the rows' gradients will be summed, for one perturbation."""

    def __post_init__(self) -> None:
        self.inputs = self.execution.arrange(self.inputs)
        self.noisy = self.problem.tracer.random
        """Whether the model samples. Each gradient then uses fresh noise, so its pass gives no gain
        that could be compared with another's."""
        self.stops = self.problem.stops and not self.noisy
        self._is_inexact = self.problem.tracer.model.is_inexact
        self._kept: dict[tuple[Wanted, object], Clean] = {}

    @property
    def costs(self) -> StepCosts:
        return step_costs(self.problem.tracer, self.judging_draws)

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, draw: object, coarse: bool = False
    ) -> tuple[Tensor | None, Tensor]:
        clean = self._clean(loss.wanted, draw, keep=not self.noisy)
        tracer, wanted = clean.tracer, self.problem.reading(loss.wanted, clean)
        attacked = (self.inputs + delta).requires_grad_()
        coarse = coarse and self.execution.bfloat16 and not loss.repairs

        def forward() -> tuple[Trace, Tensor]:
            with torch.autocast(attacked.device.type, torch.bfloat16, enabled=coarse):
                if loss.repairs:
                    trace = loss.repairs.trace(tracer, attacked, wanted, clean.seeds, relaxation)
                else:
                    trace = tracer.trace(attacked, wanted, clean.seeds)
            return replace(trace, layers=()), loss.value(trace, clean)

        trace, value = recomputed(forward) if tracer.repeatable else forward()
        if self.shared and self.problem.stops:
            value = value * self._nearness(trace, clean)
        gradient = input_gradient(value.sum(), attacked)
        own = self.problem.goal.wanted
        scored = wanted.output or loss.wanted == own or not (own.output or own.watch)
        if self.noisy or coarse or (loss.repairs and relaxation.softness) or not scored:
            return None, gradient
        if self._is_inexact:
            return self._if_legal(delta, self.judge(delta)), gradient
        return self._if_legal(delta, self._gain(trace, clean)), gradient

    @torch.no_grad()
    def judge(self, delta: Tensor) -> Tensor:
        gains, wanted = [], self._judged
        for draw in range(self.judging_draws if self.noisy else 1):
            clean = self._clean(wanted, ("judge", draw), keep=True)
            reading = self.problem.reading(wanted, clean)
            trace = clean.tracer.trace(self.inputs + delta, reading, clean.seeds)
            gains.append(self._gain(trace, clean))
        return torch.stack(gains).mean(0)

    def clean_for_judging(self) -> Clean:
        return self._clean(self._judged, ("judge", 0), keep=True)

    @property
    def _judged(self) -> Wanted:
        wanted = self.problem.goal.wanted
        return replace(wanted, served=True) if self._is_inexact else wanted

    def noise(self, *label: object) -> Tensor:
        drawn = normal_rows(self.inputs.shape[1:], self.indices, self.seed, *label)
        return torch.empty_like(self.inputs).copy_(drawn)

    def select(self, rows: Tensor) -> "PerInput":
        indices, region = [self.indices[row] for row in rows.tolist()], self.region.select(rows)
        part = replace(self, inputs=self.inputs[rows], indices=indices, region=region)
        selected = {key: clean.select(rows, indices) for key, clean in self._kept.items()}
        part._kept = {key: clean for key, clean in selected.items() if clean}
        return part

    def within(self, region: Region) -> "PerInput":
        narrower = copy.copy(self)  # which shares the clean passes
        narrower.region = region
        return narrower

    @torch.no_grad()
    def _gain(self, trace: Trace, clean: Clean) -> Tensor:
        # A random model must be pushed well past a threshold, to stay there on other draws.
        judged = self.problem.goal if self.noisy and not self.shared else self.problem
        return judged.gain(self.problem.goal.score(trace, clean), clean.score)

    def _if_legal(self, delta: Tensor, gain: Tensor) -> Tensor:
        return (
            gain.where(self.region.allows(delta), -torch.inf) if self.region.is_discrete else gain
        )

    @torch.no_grad()
    def _nearness(self, trace: Trace, clean: Clean) -> Tensor:
        """Return each row's weight in a universal perturbation's loss.

        Rows near the threshold count most, since the others have crossed it or are out of reach.
        """
        goal = self.problem.goal
        if trace.returned is None and goal.wanted.output:
            return ~goal.met(clean.score)
        assert goal.threshold is not None
        away = (goal.score(trace, clean) - goal.threshold) / (abs(goal.threshold) or 1)
        return ~goal.met(clean.score) / (1 + 4 * away.square())

    def _clean(self, wanted: Wanted, draw: object, keep: bool) -> Clean:
        key = wanted, draw if self.noisy else None
        if key in self._kept:
            return self._kept[key]
        seeds = [derive_seed(self.seed, "search", i, draw) for i in self.indices if self.noisy]
        clean = self.problem.clean(self.inputs, self.indices, seeds, wanted)
        if keep:
            self._kept[key] = clean
        return clean

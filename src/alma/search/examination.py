"""What a look at a few of the inputs teaches about the model, before any is attacked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from alma.errors import AlmaError, tolerating
from alma.gradients import Diagnosis, Relaxation, diagnose
from alma.model import Wanted
from alma.model.crops import centre
from alma.model.execution import Execution, gains_from_bfloat16, gains_from_channels_last
from alma.problem.goals.goal import Clean
from alma.problem.problem import Problem
from alma.rows import generator_for
from alma.search.batch import PerInput
from alma.search.climb import jittered
from alma.search.losses import UNKNOWN_STEADINESS, Loss

_COST = 6
"""About the steps that examining one input takes."""
_SHARE = 0.08
"""The share of the budget for diagnosing the model. If the whole sample would cost more, the
diagnosis begins with crops, or with fewer inputs."""
_LARGE = 2**20
"""Where an input's layers have more values, a crop is always tried: a diagnosis keeps them all."""
_ERRATIC = 0.25
"""A gradient counts as erratic if its cosine with the one a tenth of eps away is nearer to 0 than
this, as where the model oscillates fast. In an ordinary deep network the two mostly agree, or
oppose each other across a ridge."""


@dataclass(frozen=True)
class Sample:
    """Some inputs or crops of them, and their numbers."""

    inputs: Tensor
    indices: Sequence[int]

    def first(self, count: int) -> "Sample":
        return Sample(self.inputs[:count], self.indices[:count])

    def batch(self, problem: Problem, execution: Execution | None = None) -> PerInput:
        execution = execution or Execution()
        region = problem.threat.around(execution.arrange(self.inputs), self.indices)
        return PerInput(problem, execution, self.inputs, self.indices, 0, 1, region)


def trial_at(problem: Problem, sample: Sample) -> tuple[Clean, Tensor, Wanted]:
    """Return a pass of the sample, the sample with noise added, and the parts to compare."""
    tracer, wanted = problem.tracer, problem.goal.wanted
    points, indices = sample.inputs, sample.indices
    noisy = points + problem.threat.around(points, indices).random(generator_for("diagnosis"))
    wanted = replace(wanted, output=wanted.output and tracer.searched.output)
    # `through` brings its own gradient.
    clean = problem.goal.clean(tracer.direct(), points, indices, indices, wanted)
    return clean, noisy, problem.reading(wanted, clean)


def diagnosed(problem: Problem, sample: Sample) -> Diagnosis:
    clean, noisy, wanted = trial_at(problem, sample)
    return diagnose(clean.tracer, clean, noisy, wanted, clean.seeds)


def examined(problem: Problem, whole: Sample, budget: float) -> tuple[Diagnosis, Sample]:
    """Return the diagnosis, and the sample that it rests on.

    A cheaper sample is trusted only if it shows no problem. Otherwise the `whole` one is diagnosed.
    """
    tracer, screen, allowed = problem.tracer, whole, _SHARE * budget
    if tracer.crop and (_COST * len(whole.inputs) > allowed or tracer.layout.values > _LARGE):
        screen = replace(whole, inputs=centre(whole.inputs, tracer.crop))
    each = _COST * tracer.ledger.steps_for(screen.inputs[:1])
    screen = screen.first(max(int(allowed / each), 2 if tracer.crop else 1))
    if screen.inputs.shape != whole.inputs.shape:
        # The goal, or the threat's limits, may not fit a crop.
        with tolerating(RuntimeError, IndexError, ValueError):
            diagnosis = diagnosed(problem, screen)
            if _is_clear(diagnosis):
                return diagnosis, screen
    return diagnosed(problem, whole), whole


def _is_clear(diagnosis: Diagnosis) -> bool:
    blocked = any(blocker.kind != "random" for blocker in diagnosis.blockers)
    suspect = blocked or diagnosis.has_repairs or diagnosis.measured.irregular
    return diagnosis.own_gradient_leads and not suspect


def require_a_gradient(diagnosis: Diagnosis) -> None:
    if not diagnosis.own_gradient_runs and not diagnosis.has_repairs:
        raise AlmaError(
            "PyTorch raises an error when it differentiates this model. Leave repairs on, or "
            "name the step at fault in Autoencoder(model, surrogates={name: stand_in})."
        )


class GradientTrials:
    """The gradient at one noisy point, set against the same taken in other ways."""

    def __init__(self, problem: Problem, sample: Sample, loss: Loss) -> None:
        self._problem, self._sample, self._loss = problem, sample, loss
        self._batch = sample.batch(problem)
        self._delta = self._batch.region.random(generator_for("trial"))
        self._expected: Tensor | None = None

    def steadiness(self) -> float:
        """Return the cosine between a gradient and the one after a full step along it."""
        if self._loss.repairs or self._batch.noisy:
            return UNKNOWN_STEADINESS
        region = self._batch.region
        reached = region.at_full_budget(self._plain_gradient().view_as(self._delta))
        return self._agreement(self._batch, reached)

    def is_erratic(self) -> bool:
        """Whether the gradient has little in common with the one a tenth of eps away."""
        if self._loss.repairs or self._batch.noisy:
            return False
        beside = jittered(self._batch.region, self._delta, 0.1, "erratic")
        return 0 < abs(self._agreement(self._batch, beside)) < _ERRATIC

    def fastest(self, may_round: bool) -> Execution:
        """Return the fastest way of running the search that leaves its gradient intact."""
        tracer, plain = self._problem.tracer, Execution()
        convolves = any(isinstance(module, nn.Conv2d) for module in tracer.model.modules())
        single = tracer.model.placement()[1] == torch.float32
        coarse = may_round and single and gains_from_bfloat16(tracer.device)
        pictures = convolves and self._sample.inputs.ndim == 4
        arranged = pictures and gains_from_channels_last(tracer.device)
        options = [Execution(arranged, coarse), Execution(arranged), Execution(bfloat16=coarse)]
        for option in dict.fromkeys(options):
            if option == plain:
                continue
            self._plain_gradient()
            # Such as a view of a channels-last tensor.
            with tolerating(RuntimeError, TypeError), option.applied_to(tracer.model.module):
                if self._agreement(self._sample.batch(self._problem, option), self._delta) > 0.9:
                    return option
        return plain

    def _plain_gradient(self) -> Tensor:
        if self._expected is None:
            self._expected = self._gradient(self._batch, self._delta)
        return self._expected

    def _agreement(self, batch: PerInput, delta: Tensor) -> float:
        pair = self._plain_gradient(), self._gradient(batch, delta)
        return float(torch.cosine_similarity(*pair, 0, 1e-30))

    def _gradient(self, batch: PerInput, delta: Tensor) -> Tensor:
        return batch.slope(delta, self._loss, Relaxation.even(delta), 0, coarse=True)[1].flatten()

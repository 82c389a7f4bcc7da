"""A search that is ready for one Problem, and takes batch after batch."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from alma.compute.execution import (
    Execution,
    gains_from_bfloat16,
    gains_from_channels_last,
    keep_freed_memory,
)
from alma.data import Samples
from alma.errors import AlmaError, tolerating
from alma.goals.goal import Clean
from alma.gradients import Diagnosis, Relaxation, diagnose
from alma.model import Wanted
from alma.problem import Problem
from alma.progress import Progress, part_of, silent
from alma.rows import generator_for, spread
from alma.search.batch import Batch, PerInput
from alma.search.columns import Columns
from alma.search.losses import losses_for
from alma.search.optimizers import OPTIMIZERS, Optimizer
from alma.search.restarts import Restarts, Run
from alma.search.settings import Settings
from alma.search.step_sizes import BRIEF, ROUGH, SMOOTH
from alma.search.universal import MINIBATCH, Universal
from alma.search.until_won import AllWon, UntilWon

_WORTH_REDUCING = 2**24
"""Input values × steps below which a search is too short to gain from lower precision."""
_FOR_COLUMNS = 8
"""How many times longer a search is that must also pick its columns."""


@dataclass(frozen=True)
class Found:
    delta: Tensor
    methods: list[str]
    further_steps: int = 0
    """The most that one row took after the search's own budget."""


class Search:
    """A few of the `samples` decide the repairs and the losses for `count` inputs to come."""

    def __init__(self, problem: Problem, settings: Settings, samples: Samples, count: int) -> None:
        self.problem, self.settings, tracer = problem, settings, problem.tracer
        keep_freed_memory()
        sample, indices = samples.probe().to(tracer.device), samples.probed
        self.at_once = len(indices)
        """How many inputs a pass may have, whatever the batch size."""
        diagnosis = self.diagnosed(sample, indices)
        self.diagnosis = diagnosis if settings.repairs else diagnosis.without_repairs()
        if not self.diagnosis.own_gradient_runs and not self.diagnosis.has_repairs:
            raise AlmaError(
                "PyTorch raises an error when it differentiates this model. Leave repairs on, or "
                "name the step at fault in Autoencoder(model, surrogates={name: stand_in})."
            )
        varies = tracer.random or (settings.universal and count > 2 * MINIBATCH)
        self.losses = losses_for(problem, self.diagnosis, settings, sample, varies)
        self.execution = Execution()
        self.execution = self._fastest(sample[:2], indices[:2], count)

    def trial_at(self, points: Tensor, indices: Sequence[int]) -> tuple[Clean, Tensor, Wanted]:
        """Return a pass at `points`, those with noise added, and the parts to compare."""
        problem, tracer, wanted = self.problem, self.problem.tracer, self.problem.goal.wanted
        noisy = points + problem.threat.around(points, indices).random(generator_for("diagnosis"))
        wanted = replace(wanted, output=wanted.output and tracer.searched.output)
        # `through` brings its own gradient.
        clean = problem.goal.clean(tracer.direct(), points, indices, indices, wanted)
        return clean, noisy, problem.reading(wanted, clean)

    def diagnosed(self, points: Tensor, indices: Sequence[int]) -> Diagnosis:
        clean, noisy, wanted = self.trial_at(points, indices)
        return diagnose(clean.tracer, clean, noisy, wanted, clean.seeds)

    def repairing(self, diagnosis: Diagnosis, sample: Tensor) -> "Search":
        """Return this search for inputs that have another diagnosis."""
        other, noisy = copy.copy(self), self.problem.tracer.random
        other.diagnosis, other.execution = diagnosis, replace(self.execution, bfloat16=False)
        other.losses = losses_for(self.problem, diagnosis, self.settings, sample, noisy)
        return other

    def reused(self, problem: Problem, settings: Settings) -> "Search | None":
        """Return this search for other steps or a smaller eps, if its diagnosis holds there."""
        diagnosis, eps = self.diagnosis, problem.threat.eps
        flawless = not (diagnosis.blockers or diagnosis.has_repairs or diagnosis.may_differ)
        if not (eps == self.problem.threat.eps or (flawless and diagnosis.own_gradient_leads)):
            return None
        other = copy.copy(self)
        other.problem, other.settings = problem, settings
        other.execution = replace(self.execution, bfloat16=False)
        return other

    def taking(self, batch: PerInput) -> PerInput:
        return replace(batch, diagnosis=self.diagnosis, execution=self.execution)

    def batch(self, inputs: Tensor, indices: Sequence[int]) -> PerInput:
        seed, draws = self.settings.seed, min(max(self.settings.budget // 50, 1), 4)
        region = self.problem.threat.around(self.execution.arrange(inputs), indices)
        prepared = self.problem, self.diagnosis, self.execution
        return PerInput(*prepared, inputs, indices, seed, draws, region)

    def run(self, batch: Batch, progress: Progress = silent, start: Tensor | None = None) -> Found:
        """Find each row's worst perturbation, or with `start`, carry an earlier search on."""
        if start is None:
            return self._finished(batch, lambda batch: self._fresh(batch, progress))
        # Short steps, since long ones would first undo what they are to improve on.
        optimizer = self.losses[0].steps.refine.scaled(0.4)
        return self._finished(batch, lambda b: self._from(b, start, optimizer, self.budget))

    def briefly(self, batch: Batch, steps: int) -> Found:
        return self._finished(batch, lambda batch: self._restarts(batch, steps, silent))

    def carried_on(self, batch: Batch, start: Tensor) -> Found:
        """Search briefly from a point that was found for a larger region."""
        optimizer, steps = self.losses[0].steps.fresh.scaled(0.6), max(self.budget // 8, 20)
        return self._finished(batch, lambda b: self._from(b, start, replace(optimizer), steps))

    @property
    def budget(self) -> int:
        """The steps that an input gets. It takes fewer if it settles, or crosses its threshold."""
        settings, budget = self.settings, self.settings.budget
        if settings.steps:
            explores = settings.explores and not self.problem.tracer.encoder_only
            return budget - settings.exploring_steps * explores
        ample = settings.effort != "quick"
        if self.problem.tracer.random:  # each step needs a clean pass
            budget = budget * 3 // 4
        elif ample and self.losses[0].steps is SMOOTH:  # it settles sooner
            budget = budget * 7 // 10
        elif ample and self.losses[-1].steps is BRIEF:  # more refinement would add next to nothing
            budget -= ROUGH.longest - BRIEF.longest
        return budget * (_FOR_COLUMNS if self.problem.threat.max_changed else 1)

    def _finished(self, batch: Batch, search: Callable[[Batch], Run]) -> Found:
        found = Found(torch.zeros_like(batch.region.low), ["none"] * len(batch.region.low))
        if self.problem.threat.eps == 0:
            return found
        stops = self.problem.stops and not batch.noisy and not isinstance(batch, Universal)
        with self.execution.applied_to(self.problem.tracer.model.module):
            watched = UntilWon.over(batch) if stops else None
            with suppress(AllWon):
                run = search(watched or batch)
                names = [self.losses[number].name for number in run.loss.tolist()]
                found = Found(run.delta.contiguous(), names)
        if watched is None:
            return found
        wins = watched.wins
        delta = torch.where(spread(wins.won, found.delta), wins.delta, found.delta)
        rows = zip(wins.won.tolist(), wins.methods, found.methods, strict=True)
        return Found(delta.contiguous(), [first if won else last for won, first, last in rows])

    def _from(self, batch: Batch, start: Tensor, optimizer: Optimizer, steps: int) -> Run:
        region = batch.region.settled_on(start)
        restarts = Restarts(batch.within(region), self.losses, steps, self.settings.seed, silent)
        return restarts.single(optimizer, region.project(start))

    def _fresh(self, batch: Batch, progress: Progress) -> Run:
        region, budget = batch.region, self.budget
        if not region.max_changed or region.max_changed >= region.by_column(region.low)[0].numel():
            return self._restarts(batch, budget, progress)
        rest = max(budget // _FOR_COLUMNS, 1)
        choosing = part_of(progress, 0, 0.8)
        best = Columns(batch, self.losses[0], self.settings.seed, budget - rest, choosing).best()
        chosen = batch.within(region.settled_on(best.delta))
        run = self._restarts(chosen, rest, part_of(progress, 0.8, 0.2))
        best = best.keep(run.delta, run.score)
        return run._replace(delta=best.delta, score=best.score)

    def _restarts(self, batch: Batch, budget: int, progress: Progress) -> Run:
        restarts = Restarts(batch, self.losses, budget, self.settings.seed, progress)
        if self.settings.optimizer != "sign":
            return restarts.single(OPTIMIZERS[self.settings.optimizer]())
        return restarts.best()

    def _fastest(self, sample: Tensor, indices: Sequence[int], count: int) -> Execution:
        """Take the fastest way of running the search that leaves its gradient intact."""
        tracer, plain = self.problem.tracer, Execution()
        convolves = any(isinstance(module, nn.Conv2d) for module in tracer.model.modules())
        # Jumps make rounding matter, so a blocked model keeps its own arithmetic.
        coarse = (
            self.settings.precision == "auto"
            and count * sample[0].numel() * self.settings.budget >= _WORTH_REDUCING
            and all(blocker.kind == "random" for blocker in self.diagnosis.blockers)
            and tracer.model.placement()[1] == torch.float32
            and gains_from_bfloat16(tracer.device)
        )
        arranged = convolves and sample.ndim == 4 and gains_from_channels_last(tracer.device)
        options = [Execution(arranged, coarse), Execution(arranged), Execution(bfloat16=coarse)]
        options = [option for option in dict.fromkeys(options) if option != plain]
        if not options or self.problem.threat.eps == 0:
            return plain

        def gradient(execution: Execution) -> Tensor:
            batch = replace(self.batch(sample, indices), execution=execution)
            delta = batch.region.random(generator_for("trial"))
            with execution.applied_to(tracer.model.module):
                return batch.slope(delta, self.losses[0], Relaxation.even(delta), True)[1].flatten()

        expected = gradient(plain)
        for option in options:
            with tolerating(RuntimeError, TypeError):  # such as a view of a channels-last tensor
                if torch.cosine_similarity(gradient(option), expected, 0, 1e-30) > 0.9:
                    return option
        return plain

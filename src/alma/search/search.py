"""A search that is ready for one Problem, and takes batch after batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from alma.data import Samples
from alma.errors import AlmaError, tolerating
from alma.gradients import Relaxation, diagnose
from alma.problem import Problem
from alma.progress import Progress, silent
from alma.rows import generator_for
from alma.search.batch import PerInput
from alma.search.execution import Execution, gains_from_bfloat16, gains_from_channels_last
from alma.search.losses import losses_for
from alma.search.optimizers import OPTIMIZERS
from alma.search.restarts import Restarts
from alma.search.settings import Settings
from alma.search.step_sizes import SMOOTH
from alma.search.universal import MINIBATCH, Batch

_WORTH_REDUCING = 2**24
"""Input values × steps below which a search is too short to gain from lower precision."""
_LONGEST_SHORT_SEARCH = 90


@dataclass(frozen=True)
class Found:
    delta: Tensor
    methods: list[str]


class Search:
    """A few of the `samples` decide the repairs and the losses for `count` inputs to come."""

    def __init__(self, problem: Problem, settings: Settings, samples: Samples, count: int) -> None:
        self.problem, self.settings, tracer = problem, settings, problem.tracer
        sample, indices = samples.probe().to(tracer.device), samples.probed
        noisy = sample + problem.threat.around(sample, indices).random(generator_for("diagnosis"))
        wanted = problem.goal.wanted
        wanted = replace(wanted, output=wanted.output and tracer.searched.output)
        clean = problem.clean(sample, indices, range(len(sample)), wanted)
        diagnosis = diagnose(tracer, clean, noisy, problem.reading(wanted, clean))
        self.diagnosis = diagnosis if settings.repairs else diagnosis.without_repairs()
        if not self.diagnosis.own_gradient_runs and self.diagnosis.movements is None:
            raise AlmaError(
                "PyTorch raises an error when it differentiates this model. Leave repairs on, or "
                "name the step at fault in Autoencoder(model, surrogates={name: stand_in})."
            )
        varies = tracer.random or (settings.universal and count > 2 * MINIBATCH)
        self.losses = losses_for(problem, self.diagnosis, settings, sample, varies)
        self.execution = Execution()
        self.execution = self._fastest(sample[:2], indices[:2], count)

    def batch(self, inputs: Tensor, indices: Sequence[int]) -> PerInput:
        seed, draws = self.settings.seed, min(max(self.settings.budget // 50, 1), 4)
        return PerInput(self.problem, self.diagnosis, self.execution, inputs, indices, seed, draws)

    def run(self, batch: Batch, progress: Progress = silent, start: Tensor | None = None) -> Found:
        """Find each row's worst perturbation, or with `start`, carry an earlier search on."""
        if self.problem.threat.eps == 0:
            return Found(torch.zeros_like(batch.region.low), ["none"] * len(batch.region.low))
        tracer, settings, budget = self.problem.tracer, self.settings, self.settings.budget
        sizes = self.losses[0].steps
        # A random model's steps each need a clean pass, and a smooth model settles sooner.
        shortened = tracer.random or (sizes is SMOOTH and budget > _LONGEST_SHORT_SEARCH)
        if shortened and not settings.steps:
            budget = budget * 3 // 4
        restarts = Restarts(batch, self.losses, budget, settings.seed, progress)
        with self.execution.applied_to(tracer.model.module):
            if start is not None:
                # Short steps, since long ones would first undo what they are to improve on.
                run = restarts.single(sizes.refine.scaled(0.4), batch.region.project(start))
            elif settings.optimizer != "sign":
                run = restarts.single(OPTIMIZERS[settings.optimizer]())
            elif sizes is SMOOTH and budget <= _LONGEST_SHORT_SEARCH:
                # Through the encoder alone, no one objective can be relied on.
                several = tracer.encoder_only and len(self.losses) > 1
                run = restarts.each_loss_briefly() if several else restarts.with_one_mirror()
            elif budget < 2 * sizes.fresh_steps:
                run = restarts.single(replace(sizes.fresh[0]))
            else:
                run = restarts.in_full()
        return Found(run.delta.contiguous(), [self.losses[i].name for i in run.loss.tolist()])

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
                relaxation = Relaxation(sample.new_ones(len(sample)))
                return batch.slope(delta, self.losses[0], relaxation, coarse=True)[1].flatten()

        expected = gradient(plain)
        for option in options:
            with tolerating(RuntimeError, TypeError):  # such as a view of a channels-last tensor
                if torch.cosine_similarity(gradient(option), expected, 0, 1e-30) > 0.9:
                    return option
        return plain

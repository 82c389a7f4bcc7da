"""An attack that is ready for one model at one budget, and takes batch after batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from alma.errors import AlmaError, is_out_of_memory
from alma.gradients import Relaxation, diagnose
from alma.model import Tracer
from alma.progress import Progress, silent
from alma.rows import generator_for
from alma.search.execution import Execution, gains_from_bfloat16, gains_from_channels_last
from alma.search.landscape import Landscape, PerImage, Terrain
from alma.search.lineup import lineup
from alma.search.methods import SMOOTH
from alma.search.optimizers import OPTIMIZERS
from alma.search.settings import Settings
from alma.search.tournament import Tournament
from alma.search.universal import MINIBATCH
from alma.threats.threat import Threat

_WORTH_REDUCING = 2**24
"""Input values × steps below which a search is too short to gain from lower precision."""
_LONGEST_SPRINT = 90


@dataclass(frozen=True)
class Found:
    delta: Tensor
    methods: list[str]


class Attacker:
    """`sample` is a few of the `count` images to come. It decides the repairs for all of them."""

    def __init__(
        self, tracer: Tracer, settings: Settings, eps: float, sample: Tensor, count: int
    ) -> None:
        self.tracer, self.settings = tracer, settings
        self.threat = Threat(settings.norm, eps, tracer.bounded)
        diagnosis = diagnose(tracer, sample, self.threat)
        self.diagnosis = diagnosis if settings.repairs else diagnosis.without_repairs()
        if not self.diagnosis.own_gradient_runs and self.diagnosis.movements is None:
            raise AlmaError(
                "PyTorch raises an error when it differentiates this model. Leave repairs on, or "
                "name the step at fault in Autoencoder(model, surrogates={name: stand_in})."
            )
        noisy = tracer.random or (settings.universal and count > 2 * MINIBATCH)
        self.methods = lineup(tracer, self.diagnosis, settings, sample, noisy)
        draws = min(max(settings.budget // 50, 1), 4)
        self.terrain = Terrain(
            tracer, self.threat, self.diagnosis, Execution(), settings.seed, draws
        )
        self.terrain = replace(self.terrain, execution=self._execution(sample, count))

    def search(
        self, landscape: Landscape, progress: Progress = silent, start: Tensor | None = None
    ) -> Found:
        """Find each row's worst perturbation, or with `start`, carry an earlier search on."""
        if self.threat.eps == 0:
            nothing = torch.zeros_like(landscape.region.low)
            return Found(nothing, ["none"] * len(nothing))
        settings, budget = self.settings, self.settings.budget
        plan = self.methods[0].schedule
        # A random model's steps each need a clean pass, and a smooth model settles sooner.
        shortened = self.tracer.random or (plan is SMOOTH and budget > _LONGEST_SPRINT)
        if shortened and not settings.steps:
            budget = budget * 3 // 4
        tournament = Tournament(landscape, self.methods, budget, settings.seed, progress)
        with self.terrain.execution.applied_to(self.tracer.model.module):
            if start is not None:
                # Short steps, since long ones would first undo what they are to improve on.
                run = tournament.single(plan.refine.scaled(0.4), landscape.region.project(start))
            elif settings.optimizer != "sign":
                run = tournament.single(OPTIMIZERS[settings.optimizer]())
            elif plan is SMOOTH and budget <= _LONGEST_SPRINT:
                # Through the encoder alone, no one objective can be relied on.
                rivals = self.tracer.encoder_only and len(self.methods) > 1
                run = tournament.relay() if rivals else tournament.sprint()
            elif budget < 2 * plan.fresh_steps:
                run = tournament.single(replace(plan.fresh[0]))
            else:
                run = tournament.play()
        return Found(run.delta.contiguous(), [self.methods[i].name for i in run.method.tolist()])

    def _execution(self, sample: Tensor, count: int) -> Execution:
        """Take the fastest way of running the search that leaves its gradient intact."""
        tracer, plain = self.tracer, Execution()
        convolves = any(isinstance(module, nn.Conv2d) for module in tracer.model.modules())
        # Jumps make rounding matter, so a blocked model keeps its own arithmetic.
        coarse = (
            self.settings.precision == "auto"
            and count * sample[0].numel() * self.settings.budget >= _WORTH_REDUCING
            and all(blocker.kind == "random" for blocker in self.diagnosis.blockers)
            and tracer.model._placement()[1] == torch.float32
            and gains_from_bfloat16(tracer.device)
        )
        arranged = convolves and sample.ndim == 4 and gains_from_channels_last(tracer.device)
        options = [Execution(arranged, coarse), Execution(arranged), Execution(bfloat16=coarse)]
        options = [option for option in dict.fromkeys(options) if option != plain]
        if not options or self.threat.eps == 0:
            return plain
        sample = sample[:2].to(tracer.device)
        expected = self._trial_gradient(plain, sample)
        for option in options:
            try:
                gradient = self._trial_gradient(option, sample)
            except (RuntimeError, TypeError) as error:  # such as a view of a channels-last tensor
                if is_out_of_memory(error):
                    raise
                continue
            if torch.cosine_similarity(gradient, expected, 0, 1e-30) > 0.9:
                return option
        return plain

    def _trial_gradient(self, execution: Execution, sample: Tensor) -> Tensor:
        landscape = PerImage(replace(self.terrain, execution=execution), sample, range(len(sample)))
        delta = landscape.region.random(generator_for("trial"))
        with execution.applied_to(self.tracer.model.module):
            relaxation = Relaxation(sample.new_ones(len(sample)))
            return landscape.slope(delta, self.methods[0], relaxation, coarse=True)[1].flatten()

"""Make a defence from a model and data, and hold it to the clean cost that the user allows."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.data.image import similarity
from alma.defence.attacker import Attacker
from alma.defence.costs import Costs, weakened
from alma.defence.defence_summary import LEAST_QUIET, CleanCost
from alma.defence.defended import Defended, defended_for
from alma.defence.filter_places import choose_places
from alma.defence.filters import Filtered
from alma.defence.identity import identify
from alma.defence.parts import weights_of
from alma.defence.plan import Plan
from alma.defence.purification import Purified
from alma.defence.serving import cached, pictures_of
from alma.defence.training import Trainer, batch_size
from alma.defence.training_loss import TrainingLoss
from alma.errors import AlmaError
from alma.model import Autoencoder, Tracer
from alma.model.feeding import has_rows
from alma.model.restore import seeded
from alma.problem.problem import Problem
from alma.progress import Progress, part_of, silent
from alma.rows import evenly_spaced
from alma.search.workers import Workers

_BLOCKS = 40
_FEWEST = 4
_FEWEST_SERVED, _SERVED_VALUES = 8, 2**20
"""The served pictures on which a limit is checked: so many, or more if they are small."""


@dataclass(frozen=True)
class Split:
    """Three quarters to train on, an eighth to calibrate the defence's strength against the limits
    on clean cost, and an eighth to report on."""

    training: list[int]
    calibration: list[int]
    report: list[int]

    @classmethod
    def of(cls, count: int) -> "Split":
        if count < _FEWEST:
            raise AlmaError(
                "A defence is tested on images that it was not trained on, so it needs at least 4, "
                "and works with thousands. Give more, or cut squares from them with --crops."
            )
        # In blocks, so that neighbours such as crops of one picture stay on one side.
        blocks = min(_BLOCKS, count)
        parts: list[list[int]] = [[], [], []]
        for index in range(count):
            parts[{1: 1, 3: 2}.get(index * blocks // count % 8, 0)].append(index)
        return cls(*parts)

    def with_each_kind(self, kinds: Sequence[bool]) -> "Split":
        """Stratify the split by `kinds` if a part lacks one, as where alarms come in a few runs."""
        groups = [[row for row, own in enumerate(kinds) if own == kind] for kind in (False, True)]
        lacking = any(len({kinds[row] for row in part}) < 2 for part in vars(self).values())
        if not lacking or min(map(len, groups)) < _FEWEST:
            return self
        parts: list[list[int]] = [[], [], []]
        for group in groups:
            for part, places in zip(parts, vars(Split.of(len(group))).values(), strict=True):
                part += [group[place] for place in places]
        return Split(*map(sorted, parts))


def some_of(rows: Sequence[int], most: int) -> list[int]:
    return [rows[position] for position in evenly_spaced(len(rows), most)]


def checked_perturbations(given: Tensor | None, samples: Samples, plan: Plan) -> Tensor | None:
    """Return the user's universal perturbations as a batch."""
    if given is None:
        return None
    if plan.method != "paper":
        raise AlmaError(
            "Only the paper's method trains on given perturbations. Add --method paper."
        )
    if tuple(given.shape[-len(samples.shape) :]) != samples.shape:
        raise AlmaError(
            f"The perturbations have shape {tuple(given.shape)}, and the inputs {samples.shape}. "
            "Give ones from a universal attack on inputs of that shape."
        )
    return given.detach().reshape(-1, *samples.shape).cpu().clone()


@dataclass
class DefenceMaker:
    """Splits the data, trains a defence, and weakens it until its clean costs are within limits.

    `posed(model)` is a context manager. It freezes the model in evaluation mode, yields its
    `Problem`, and restores the model's weights and state on exit.
    """

    base: Autoencoder
    samples: Samples
    posed: Callable[[Autoencoder], AbstractContextManager[Problem]]
    plan: Plan
    workers: Workers = field(default_factory=Workers)

    def __post_init__(self) -> None:
        self.split = Split.of(len(self.samples))

    @property
    def held_out(self) -> list[int]:
        """The job's inputs to report on."""
        return self.split.report

    def served(self, rows: Sequence[int]) -> list[int]:
        """Return the served pictures of some held-out crops."""
        return pictures_of(self.samples, rows, self.split.training)

    def of_length(self, steps: int | None) -> "DefenceMaker":
        """Return a copy with other training steps, which keeps the split that `check` settled."""
        other = copy.copy(self)
        other.plan = replace(self.plan, steps=steps)
        return other

    def check(self) -> None:
        """Settle the split, and refuse a plan that cannot work, before any folder is taken."""
        plan = self.plan
        with self.posed(self.base) as problem:
            if plan.tunes:
                weights_of(plan.train, problem.tracer, self._sample(problem.tracer))
            elif plan.method == "hmc":
                _require_purifiable(problem.tracer)
            elif plan.places is not None:
                choose_places(problem.tracer, self._sample(problem.tracer), plan.places)
            if problem.goal.stops_at_threshold:
                self._split_by_verdict(problem)

    def _split_by_verdict(self, problem: Problem) -> None:
        goal, size, met = problem.goal, batch_size(self.samples), list[bool]()
        for first in range(0, len(self.samples), size):
            rows = range(len(self.samples))[first : first + size]
            inputs = self.samples.take(rows).to(problem.tracer.device)
            met += goal.met(problem.clean(inputs, rows, rows, goal.wanted).score).tolist()
        self.split = self.split.with_each_kind(met)
        quiet = sum(past != goal.higher_is_worse for past in met)
        if quiet < max(LEAST_QUIET * len(met), 1):
            raise AlmaError(
                f"Only {quiet:,} of the {len(met):,} inputs raise no alarm. A defence must leave "
                "normal inputs quiet, and needs them to learn and to check that. Add normal ones "
                "to the data, so that they make up a quarter of it or more."
            )
        if all(met[row] for row in self.split.training):
            raise AlmaError(
                f"Every input is already {'above' if goal.higher_is_worse else 'at or below'} the "
                f"threshold, so the goal {goal.name} leaves nothing to defend. Give both normal "
                "inputs and ones that raise an alarm."
            )

    def fit(
        self, given: Tensor | None, state_file: Path | None = None, progress: Progress = silent
    ) -> Defended:
        """Return the defended model. `state_file` lets a killed call carry on."""
        base, plan, samples = self.base, self.plan, self.samples
        identity = identify(base, samples.shape, samples.are_pictures)
        if samples.served:  # the size at which the loaded defence reads files
            identity["picture_shape"] = list(samples.served.shape)
        with self.posed(base) as before:
            sample, filters = self._sample(before.tracer), plan.method in ("fresh", "paper")
            places = choose_places(before.tracer, sample, plan.places) if filters else []
        # Copy the base outside `posed`, which freezes it and patches its modules for a while.
        defended = defended_for(base, plan, places, identity)
        purified = defended.module if isinstance(defended.module, Purified) else None
        scale = _calibrated(purified, plan, sample) if purified else None
        with self.posed(base) as before, self.posed(defended.audited) as after:
            costs = self._costs(before, after, cached(samples))
            if scale is None:
                scale = self._train(defended, costs, given, state_file, part_of(progress, 0, 0.97))
            rows = (self._few(part, before) for part in (self.split.calibration, self.split.report))
            costs = self._costs(before, after, samples.served) if samples.served else costs
            defended.cost = weakened(costs.held_on(*rows), scale)
        # Leaving `posed` has restored the old weights, so apply the trained ones again.
        scale(defended.cost.strength)
        progress(1)
        return defended

    def cost_of(self, defended: Defended) -> tuple[CleanCost, tuple[float, ...]]:
        """Return the costs that a report shows, and the PSNR without the defence and with it."""
        served = self.samples.served or self.samples
        with self.posed(self.base) as before, self.posed(defended.audited) as after:
            costs = self._costs(before, after, served)
            found = costs.on(self._few(self.split.report, before))()
        values: Any = {name: float(cost.value) for name, cost in costs.of(found).items()}
        kept = ~found["alarm before"] if "past" in found else slice(None)
        each = self.base.reconstructed(served.take([0])).numel()
        errors = (float(found[name][kept].mean()) / each for name in ("error before", "error"))
        return replace(defended.cost or CleanCost(), **values), tuple(map(similarity.psnr, errors))

    def _costs(self, before: Problem, after: Problem, samples: Samples) -> Costs:
        return Costs(before, after, samples, self.plan)

    def _few(self, rows: Sequence[int], problem: Problem) -> list[int]:
        if served := self.samples.served:
            count = max(_FEWEST_SERVED, _SERVED_VALUES // served.values_each)
            return some_of(self.served(rows), count)
        # A decoder that is only for scoring is slow.
        return some_of(rows, 32 if problem.tracer.encoder_only else 32 * batch_size(self.samples))

    def _train(
        self, defended: Defended, costs: Costs, given: Tensor | None, state_file: Path | None,
        progress: Progress,
    ) -> Callable[[float], None]:  # fmt: skip
        """Return a function that gives the model the trained defence, at a strength from 0 to 1."""
        plan, tracer, module = self.plan, costs.after.tracer, defended.audited.module
        filtered = module if isinstance(module, Filtered) and not plan.tunes else None
        if filtered is None:
            weights = weights_of(plan.train, tracer, self._sample(tracer))
        else:
            weights = list(filtered.filters.parameters())
        first = [weight.detach().clone() for weight in weights]
        count = (plan.train_batch or batch_size(self.samples)) * plan.length
        attacker = Attacker(costs.after, costs.samples, weights, None, count, plan.seed)
        objective = TrainingLoss(costs, attacker.picks_codes, self.workers)
        given, rows = given if plan.method == "paper" else None, self.split.training
        trainer = Trainer(attacker, objective, costs.samples, rows, plan, given, self.workers)
        with attacker.search.execution.applied_to(module):
            trainer.run(state_file, progress)

        def scale(strength: float) -> None:
            # Tuned weights are weakened by going back toward the model's own.
            for weight, own, trained in zip(weights, first, trainer.trained, strict=True):
                weight.data.copy_(own.to(trained).lerp(trained, 1 if filtered else strength))
            if filtered:
                filtered.set_strength(strength)

        return scale

    def _sample(self, tracer: Tracer) -> Tensor:
        count = max(2, min(32, 2**17 // self.samples.values_each))
        return self.samples.take(some_of(self.split.training, count)).to(tracer.device)


def _require_purifiable(tracer: Tracer) -> None:
    latents, model = tracer.layout.latents, tracer.model
    if len(latents) != 1 or "#" in latents[0].name or model.hints.encoder_only:
        raise AlmaError("HMC needs a Gaussian VAE with one latent and a decoder. Use filters.")
    if latents[0].batch_axis:
        raise AlmaError("HMC needs a latent whose first axis counts the inputs. Use filters.")
    if any(map(has_rows, model.arguments.values())):
        raise AlmaError("HMC cannot give each input arguments of its own. Use filters.")


def _calibrated(purified: Purified, plan: Plan, sample: Tensor) -> Callable[[float], None]:
    """Fit a purifier, and return a function that shortens its steps to a strength from 0 to 1."""
    with seeded(plan.seed, sample.device), torch.autocast(sample.device.type, enabled=False):
        purified.calibrate(sample)
    full = float(purified.step_size)

    def scale(strength: float) -> None:
        purified.step_size.fill_(strength * full)

    return scale

"""Make a defence from a model and data, and hold it to the clean quality that the user allows."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.defence.defended import Defended, identify
from alma.defence.filters import Filtered
from alma.defence.places import choose_places
from alma.defence.plan import Plan
from alma.defence.purification import Purified
from alma.defence.training import ATTACK_STEPS, BATCH, Trainer
from alma.errors import AlmaError
from alma.goals import Damage
from alma.model import Autoencoder, Tracer, traced
from alma.model.state import seeded
from alma.problem import Problem
from alma.progress import Progress, part_of, silent
from alma.rows import evenly_spaced, row_mean
from alma.search.attack import Attack
from alma.search.batch_size import BatchSize
from alma.search.search import Search
from alma.search.settings import Settings
from alma.search.workers import Workers
from alma.threats import Threat

_BLOCKS = 40
_MOST_CACHED_VALUES = 2**26


@dataclass(frozen=True)
class Split:
    """Three quarters to train on, an eighth to hold the quality on, and an eighth to report on."""

    training: Samples
    calibration: Samples
    report: Samples

    @classmethod
    def of(cls, samples: Samples) -> "Split":
        if len(samples) < 4:
            raise AlmaError(
                "A defence is tested on images that it was not trained on, so it needs at least 4, "
                "and works with thousands. Give more, or cut squares from them with --crops."
            )
        # In blocks, so that neighbours such as crops of one picture stay on one side.
        blocks = min(_BLOCKS, len(samples))
        parts: list[list[int]] = [[], [], []]
        for index in range(len(samples)):
            block = index * blocks // len(samples)
            parts[{1: 1, 3: 2}.get(block % 8, 0)].append(index)
        return cls(*(samples.subset(part) for part in parts))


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


def universal_perturbation(
    base: Autoencoder, samples: Samples, plan: Plan, threat: Threat, progress: Progress
) -> Tensor:
    """Fit the default universal attack to the undefended model."""
    settings = Settings(universal=True, seed=plan.seed, steps=min(max(plan.steps // 5, 10), 400))
    with traced(base, samples.probe()) as tracer:
        attack = Attack(Problem(tracer, Damage(), threat), samples, settings)
        return attack.fit_shared(Workers(), progress).delta.cpu()


def fit(
    base: Autoencoder,
    split: Split,
    plan: Plan,
    threat: Threat,
    perturbations: Tensor | None = None,
    state_file: Path | None = None,
    progress: Progress = silent,
) -> Defended:
    """Return the defended model. `state_file` lets a killed call carry on."""
    samples = split.training
    identity = identify(base, samples.shape, samples.are_pictures)
    with traced(base, samples.probe()) as before:
        sample = samples.take(
            evenly_spaced(len(samples), max(2, min(32, 2**17 // samples.values_each)))
        )
        sample = sample.to(before.device)
        if plan.method == "hmc":
            return _purified(base, plan, identity, sample)
        defended = Defended(base, plan, choose_places(before, sample, plan.places), identity)
        if plan.method == "paper" and perturbations is None:
            perturbations = universal_perturbation(base, samples, plan, threat, silent)
        filtered = defended.module
        assert isinstance(filtered, Filtered)
        with traced(defended, samples.probe()) as after:
            settings = Settings(steps=ATTACK_STEPS * plan.steps, seed=plan.seed)
            search = Search(Problem(after, Damage(), threat), settings, samples, BATCH)
            given = perturbations if plan.method == "paper" else None
            trainer = Trainer(before, search, filtered, _cached(samples), plan, given)
            with search.execution.applied_to(filtered.base):
                trainer.run(state_file, part_of(progress, 0, 0.97))
            strength = _strongest_allowed(before, after, filtered, split.calibration, plan)
    filtered.set_strength(strength)  # now that borrowing has ended, which would have undone it
    filtered.filters.zero_grad()
    progress(1)
    return defended


def _purified(base: Autoencoder, plan: Plan, identity: dict[str, Any], sample: Tensor) -> Defended:
    if len(identity["latent"]) != 1 or "#" in identity["latent"][0] or base.hints.encoder_only:
        raise AlmaError("HMC needs a Gaussian VAE with one latent and a decoder. Use filters.")
    defended = Defended(base, plan, (), identity)
    assert isinstance(defended.module, Purified)
    with seeded(plan.seed, sample.device):
        defended.module.calibrate(sample)
    return defended


def _cached(samples: Samples) -> Samples:
    """Keep data that is small enough in memory, since training reads each row many times."""
    if len(samples) * samples.values_each > _MOST_CACHED_VALUES:
        return samples
    rows = torch.cat(list(samples.chunks()))
    return replace(samples, read=lambda indices: rows[list(indices)])


def _strongest_allowed(
    before: Tracer, after: Tracer, filtered: Filtered, samples: Samples, plan: Plan
) -> float:
    """Weaken the filters until unseen images lose no more PSNR than allowed, with a margin."""
    most = 32 if before.encoder_only else 512  # a decoder that is only for scoring is slow
    samples = _cached(samples.subset(evenly_spaced(len(samples), most)))
    reference = _errors(before, samples)

    def holds(strength: float) -> bool:
        filtered.set_strength(strength)
        errors = _errors(after, samples)
        drops = 10 * (errors / reference).log10()
        # PSNR is averaged per image by some, and taken of the mean error by others.
        drop = max(float(drops.mean()), 10 * math.log10(errors.sum() / reference.sum()))
        margin = 2 * float(drops.std(correction=0)) / len(drops) ** 0.5
        return drop + margin <= plan.max_psnr_drop

    if holds(1.0):
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _errors(tracer: Tracer, samples: Samples) -> Tensor:
    def errors(indices: list[int]) -> Tensor:
        images = samples.take(indices).to(tracer.device)
        return row_mean((tracer.reconstruct(images, indices) - images).square()) + 1e-12

    batches = BatchSize.suited_to(samples.shape, tracer.device, None)
    return torch.cat(list(batches.over(range(len(samples)), errors)))

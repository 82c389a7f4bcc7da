"""The checks, run on a sample of the attacked images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from alma.analysis.random_search import random_search
from alma.data import Samples
from alma.progress import Progress
from alma.results import Check, Point
from alma.rows import evenly_spaced
from alma.search import Campaign, Found, Settings

_MARGIN = 1.03
"""How much more damage another search may find before ours counts as understated."""


@dataclass(frozen=True)
class Examination:
    checks: tuple[Check, ...]
    ladder: tuple[Point, ...]


def examine(
    campaign: Campaign,
    scores: dict[str, Tensor],
    sample: Sequence[int],
    deltas: Tensor,
    smaller: Point | None,
    progress: Progress,
) -> Examination:
    """Check a finished campaign, from all images' `scores` and a `sample`'s perturbations.

    `smaller` is the audit's result at the next smaller eps, if it has one.
    """
    eps, damage = campaign.attacker.threat.eps, scores["damage"]
    finite = _finite(damage)
    if eps == 0 or not finite.passed:
        return Examination((finite,), ())
    trials = _Trials(campaign, sample, deltas)
    ladder = [trials.at(eps / 4)] if smaller is None else []
    ladder += [trials.at(eps / 2), trials.own]
    progress(0.4)
    checks = [
        finite,
        _reconstructs(campaign.samples, scores["clean_error"]),
        _gradient(campaign),
        _beats_noise(float(damage.mean()), float(scores["noise_damage"].mean())),
        _grows(ladder, smaller, float(damage.mean())),
        trials.gradient_free(),
    ]
    progress(0.8)
    checks.append(trials.converged())
    if not campaign.settings.is_default_method:
        checks.append(trials.default_attack())
    return Examination(tuple(checks), tuple(ladder))


def _finite(damage: Tensor) -> Check:
    bad = int((~damage.isfinite()).sum())
    detail = f"The model returned NaN or infinity for {bad} of {len(damage)} inputs."
    return Check("finite", not bad, detail if bad else "The model's outputs were all finite.")


def _reconstructs(samples: Samples, errors: Tensor) -> Check:
    """Catch missing weights or a wrong range: a model that ignores its input looks robust."""
    rows = samples.take(evenly_spaced(len(samples), 16))
    spread = max(float(rows.var(correction=0)), 0.01 * samples.bounded)
    if float(errors.square().mean()) / samples.values_each <= spread:
        return Check("reconstructs", True, "Its outputs resemble its inputs.")
    detail = (
        "The model reconstructs these inputs worse than one constant value would. "
        "Check its weights, value range and normalisation."
    )
    return Check("reconstructs", False, detail)


def _gradient(campaign: Campaign) -> Check:
    blockers = [b for b in campaign.attacker.diagnosis.blockers if b.kind != "random"]
    left = [blocker for blocker in blockers if not blocker.repaired]
    if not campaign.tracer.repeatable:
        detail = (
            "The model has a source of noise that cannot be seeded, so the damage mixes the "
            "attack's effect with that noise. Draw from PyTorch's generator instead."
        )
        return Check("gradient", False, detail)
    if left:
        remedy = (
            "Turn repairs on." if not campaign.settings.repairs else "Supply a surrogate for it."
        )
        return Check("gradient", False, f"The search was blind: {left[0]}. {remedy}")
    if blockers:
        places = "one place" if len(blockers) == 1 else f"{len(blockers)} places"
        return Check("gradient", True, f"The gradient dies in {places}, and was repaired there.")
    return Check("gradient", True, "Nothing blocks the gradient.")


def _beats_noise(damage: float, noise: float) -> Check:
    detail = f"The attack did {damage:.3g} damage, and random noise {noise:.3g}."
    return Check("beats_noise", damage > noise, detail)


def _grows(ladder: list[Point], smaller: Point | None, mean: float) -> Check:
    half, full = ladder[-2:]
    if smaller is not None and smaller.damage > mean * _MARGIN:
        detail = f"A smaller eps did more damage: {smaller.damage:.3g} against {mean:.3g}."
        return Check("grows_with_eps", False, detail)
    detail = f"Half the eps did {half.damage:.3g} damage, and the whole {full.damage:.3g}."
    return Check("grows_with_eps", full.damage > half.damage, detail)


class _Trials:
    """Short rival searches, whose cost follows the main search's."""

    def __init__(self, campaign: Campaign, sample: Sequence[int], deltas: Tensor) -> None:
        self._campaign, self._sample, self._deltas = campaign, sample, deltas
        self._eps, budget = campaign.attacker.threat.eps, campaign.settings.budget
        self._steps = min(max(budget // 10, 10), 33)
        self._queries = 16 if campaign.tracer.encoder_only else min(max(budget // 2, 32), 300)
        # Every trial is scored as this one is, on the same draws, so that few draws are enough.
        self._short = self._rival(self._eps)
        self.own = _point(self._eps, self._short.replay(sample, self._deltas_of))

    def at(self, eps: float, settings: Settings | None = None) -> Point:
        rival = self._rival(eps, settings)
        return _point(eps, rival.try_out(self._sample, lambda on, _: rival.attacker.search(on)))

    def gradient_free(self) -> Check:
        seed = self._campaign.settings.seed
        scores = self._short.try_out(
            self._sample, lambda on, _: Found(random_search(on, self._queries, seed), ["random"])
        )
        search = f"A search of {self._queries} tries with no gradient"
        return self._compared("gradient_free", search, _point(self._eps, scores), "")

    def converged(self) -> Check:
        rival, device = self._short, self._campaign.tracer.device
        scores = rival.try_out(
            self._sample,
            lambda on, rows: rival.attacker.search(on, start=self._deltas_of(rows).to(device)),
        )
        search = f"Carrying on for {self._steps} more steps"
        return self._compared("converged", search, _point(self._eps, scores), " Raise --effort.")

    def default_attack(self) -> Check:
        chosen = self._campaign.settings
        default = Settings(chosen.norm, universal=chosen.universal, seed=chosen.seed)
        found = self.at(self._eps, default)
        remedy = " Use the default settings for a verdict."
        return self._compared("default_attack", "A short default attack", found, remedy)

    def _compared(self, name: str, search: str, found: Point, remedy: str) -> Check:
        passed = found.damage <= self.own.damage * _MARGIN
        detail = f"{search} reached {found.damage:.3g}, against the attack's {self.own.damage:.3g}."
        return Check(name, passed, detail if passed else detail + remedy)

    def _rival(self, eps: float, settings: Settings | None = None) -> Campaign:
        main = self._campaign
        short = replace(settings or main.settings, steps=self._steps, precision="float32")
        tracer = copy.copy(main.tracer)
        tracer.encoder_only = short.encoder_only or tracer.model._hint("encoder_only")
        return Campaign(tracer, main.samples, short, eps, main.batches)

    def _deltas_of(self, indices: Sequence[int]) -> Tensor:
        if self._campaign.settings.universal:
            return self._deltas
        return self._deltas[[self._sample.index(index) for index in indices]]


def _point(eps: float, scores: tuple[Tensor, Tensor]) -> Point:
    return Point(eps, float(scores[0].mean()), float(scores[1].mean()))

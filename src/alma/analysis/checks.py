"""The checks, run on a sample of the attacked images."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from alma.analysis.columns import column_axis
from alma.analysis.switch_check import switch_check
from alma.goals import Damage
from alma.problem import Outcome
from alma.progress import Progress
from alma.results import Check, Point
from alma.rows import evenly_spaced
from alma.search.attack import Attack, Deltas, Find, joined
from alma.search.batch import Batch
from alma.search.random_search import random_search
from alma.search.search import Found
from alma.search.settings import Settings

Scores = dict[str, Tensor]

MARGIN = 0.03
"""How much more another search may gain before ours counts as understated."""
_NONE_TO_ATTACK = (
    "Every input starts on the attacker's side of the threshold, so nothing was tested. Check the "
    "threshold. To hide alarms, give inputs that raise one; to forge them, inputs that do not."
)


@dataclass(frozen=True)
class Rival:
    """Another search, and what it found on the checked inputs."""

    check: str
    method: str
    """What results call it. `{}` stands for the method that it carried on from."""
    won: bool
    """Whether it did so much better than the attack that the check failed."""
    outcomes: list[Outcome]
    shared: Tensor | None
    """Its universal perturbation, if the attack is one."""
    run: Callable[[Sequence[int]], Iterator[Outcome]]


@dataclass(frozen=True)
class Examination:
    checks: tuple[Check, ...]
    ladder: tuple[Point, ...] = ()
    """The checked inputs' scores at smaller budgets, and last at this one."""
    rivals: Sequence[Rival] = ()


def examine(
    attack: Attack,
    scores: Scores,
    methods: Sequence[str],
    sample: Sequence[int],
    holding: Callable[[Sequence[int]], Deltas],
    smaller: Scores | None,
    progress: Progress,
    turn: int = 0,
) -> Examination:
    """Set rival searches against the attack on the `sample`. Each `turn` has other random starts.

    `scores` are all inputs', and `smaller` the same at the audit's next smaller eps, if any.
    """
    eps, finite = attack.problem.threat.eps, _finite(scores["damage"] + scores["score"])
    if eps == 0 or not finite.passed:
        return Examination((finite,))
    if not sample:
        return Examination((finite, Check("has_inputs", False, _NONE_TO_ATTACK)))
    trials = _Trials(attack, sample, holding(sample), turn)
    halves = (eps / 4, eps / 2)[smaller is not None :] if eps < math.inf else ()
    ladder = {size: trials.at(size) for size in halves}
    progress(0.4)
    noise = scores | {"score": scores["noise_score"]}
    switches = switch_check(attack, holding, methods)
    checks = [
        finite,
        _reconstructs(attack, scores),
        _gradient(attack),
        switches,
        trials.beats("beats_noise", "Random noise", noise, scores),
    ]
    growth = [
        trials.beats("grows_with_eps", "Half the eps", ladder[h], trials.own) for h in halves[-1:]
    ]
    if smaller is not None:
        growth.append(trials.matches("grows_with_eps", "A smaller eps", smaller, scores))
    checks += [*sorted(growth, key=lambda check: check.passed)[:1], trials.gradient_free()]
    progress(0.8)
    checks.append(trials.converged())
    if not attack.settings.is_default_method:
        checks.append(trials.default_attack())
    points = (point_at(*step) for step in (ladder | {eps: trials.own}).items())
    return Examination(tuple(checks), tuple(points), trials.rivals)


def point_at(eps: float, scores: Scores) -> Point:
    names = ("damage", "noise_damage", "score", "noise_score")
    return Point(eps, *(float(scores[name].mean()) for name in names))


def _finite(damage: Tensor) -> Check:
    bad = int((~damage.isfinite()).sum())
    detail = f"The model returned NaN or infinity for {bad} of {len(damage)} inputs."
    return Check("finite", not bad, detail if bad else "The model's outputs were all finite.")


def unexplained(attack: Attack, scores: Scores, least_variance: float = 0.01) -> float:
    """Return the clean squared error as a share of the inputs' variance."""
    samples, tracer = attack.samples, attack.problem.tracer
    axis = column_axis(attack)
    if axis is None:
        count = min(max(2**22 // samples.values_each, 16), 512)
        rows = [samples.take([index]).flatten() for index in evenly_spaced(len(samples), count)]
        spread = max(
            float(torch.cat(rows).var(correction=0)), least_variance * samples.bounded, 1e-30
        )
        return float(scores["clean_error"].square().mean()) / fmean(map(len, rows)) / spread
    # Each column counts alike, or one large column would hide the rest.
    indices = evenly_spaced(len(samples), max(2**16 // samples.values_each, 16))
    inputs = attack.inputs(indices)
    outputs = tracer.direct().on(indices).reconstruct(inputs, indices)
    inputs, outputs = (t.movedim(axis % (t.ndim - 1) + 1, 0).flatten(1) for t in (inputs, outputs))
    errors, spreads = (outputs - inputs).square().mean(1), inputs.var(1, correction=0)
    varies = inputs.amax(1) > inputs.amin(1)
    if not varies.any():
        return float(errors.mean() / inputs.var(correction=0).clamp(min=1e-30))
    # Capped, so that no one column that hardly varies fails the model.
    return float((errors / spreads)[varies].clamp(max=2).mean())


def _reconstructs(attack: Attack, scores: Scores) -> Check:
    """Catch missing weights or a wrong range: a model that ignores its input looks robust."""
    if unexplained(attack, scores) <= 1:
        return Check("reconstructs", True, "Its outputs resemble its inputs.")
    detail = (
        "The model reconstructs these inputs worse than one constant value would. "
        "Check its weights, value range and normalisation."
    )
    return Check("reconstructs", False, detail)


def _gradient(attack: Attack) -> Check:
    blockers = [b for b in attack.blockers if b.kind != "random"]
    left = [b for b in blockers if not b.repaired and b.kind != "opaque"]
    opaque = [blocker for blocker in blockers if blocker.kind == "opaque"]
    if not attack.problem.tracer.repeatable:
        detail = (
            "The model has a source of noise that cannot be seeded, so the damage mixes the "
            "attack's effect with that noise. Draw from PyTorch's generator instead."
        )
        return Check("gradient", False, detail)
    if left:
        remedy = "Turn repairs on." if not attack.settings.repairs else "Supply a surrogate for it."
        return Check("gradient", False, f"The search was blind: {left[0]}. {remedy}")
    if opaque:
        detail = f"The worst case may hide in an opaque part of the model: {opaque[0]}."
        return Check("gradient", False, f"{detail} Supply a surrogate for it.")
    if blockers:
        places = "one place" if len(blockers) == 1 else f"{len(blockers)} places"
        return Check("gradient", True, f"The gradient dies in {places}, and was repaired there.")
    return Check("gradient", True, "Nothing blocks the gradient.")


class _Trials:
    """Short rival searches, whose cost follows the main search's."""

    def __init__(self, attack: Attack, sample: Sequence[int], deltas: Deltas, turn: int) -> None:
        self.rivals: list[Rival] = []
        self._seed = attack.settings.seed + turn
        self._attack, self._sample, self._deltas_of = attack, sample, deltas
        self._eps, budget = attack.problem.threat.eps, attack.settings.budget
        self._steps = min(max(budget // 10, 10), 33)
        self._queries = 16 if attack.problem.tracer.encoder_only else min(max(budget // 2, 32), 300)
        # Every trial is scored as this one is, on the same draws, so that few draws are enough.
        self._short = self._rival(self._eps, attack.settings)
        self.own = _scores(self._short.replay(sample, self._deltas_of))

    def at(self, eps: float) -> Scores:
        rival = self._rival(eps, self._attack.settings)
        return self._run("grows_with_eps", "a smaller eps", rival, lambda b, _: rival.find(b))

    def gradient_free(self) -> Check:
        def find(batch: Batch, _: Sequence[int]) -> Found:
            return Found(random_search(batch, self._queries, self._seed).delta, [""])

        found = self._run("gradient_free", "no gradient", self._short, find)
        search = f"A search of {self._queries} tries with no gradient"
        return self.matches("gradient_free", search, found, self.own)

    def converged(self) -> Check:
        rival, device = self._short, self._attack.problem.tracer.device

        def find(batch: Batch, rows: Sequence[int]) -> Found:
            return rival.search.run(batch, start=self._deltas_of(rows).to(device))

        found = self._run("converged", "{}", rival, find)
        search = f"Carrying on for {self._steps} more steps"
        remedy = " Raise --steps." if self._attack.settings.steps else " Raise --effort."
        return self.matches("converged", search, found, self.own, remedy)

    def default_attack(self) -> Check:
        chosen = self._attack.settings
        rival = self._rival(self._eps, Settings(universal=chosen.universal, seed=chosen.seed), True)
        found = self._run("default_attack", "", rival, lambda batch, _: rival.find(batch))
        remedy = " Use the default settings for a verdict."
        return self.matches("default_attack", "A short default attack", found, self.own, remedy)

    def _run(self, check: str, method: str, rival: Attack, find: Find) -> Scores:
        """Run a rival on the sample, and keep what it found."""
        deltas: list[Tensor] = []

        def noted(batch: Batch, rows: Sequence[int]) -> Found:
            found = find(batch, rows)
            deltas[:] = [found.delta]
            return found

        outcomes = list(rival.try_out(self._sample, noted))
        scores, shared = _scores(outcomes), deltas[0] if rival.settings.universal else None
        won = not self.matches(check, "", scores, self.own).passed
        again = partial(rival.try_out, find=find)
        self.rivals.append(Rival(check, method, won, outcomes, shared, again))
        return scores

    def matches(self, name: str, what: str, rival: Scores, own: Scores, remedy: str = "") -> Check:
        passed = self._gain(rival) <= self._gain(own) + MARGIN * abs(self._gain(own))
        # The default attack keeps its rivals' wins. Another's count would be known to be too low.
        if not self._attack.settings.is_default_method:
            passed = passed and self._wins(rival) <= self._wins(own)
        return Check(name, passed, self._worded(what, rival, own) + ("" if passed else remedy))

    def beats(self, name: str, what: str, rival: Scores, own: Scores) -> Check:
        """Only free damage must always grow. Counts, floors and limits may rightly give a tie."""
        problem = self._attack.problem
        free = problem.threat.is_ball and problem.threat.through is None and not problem.stops
        if not (free and isinstance(problem.goal, Damage)):
            return self.matches(name, what, rival, own)
        return Check(name, self._gain(own) > self._gain(rival), self._worded(what, rival, own))

    def _gain(self, scores: Scores) -> float:
        problem, clean = self._attack.problem, scores["clean_score"]
        gains = problem.gain(scores["score"], clean)
        return float((gains[~problem.goal.met(clean)] if problem.stops else gains).mean())

    def _rival(self, eps: float, settings: Settings, thorough: bool = False) -> Attack:
        main, size = self._attack.problem, self._attack.batches.size
        tracer = copy.copy(main.tracer)
        tracer.encoder_only = settings.encoder_only or tracer.model.hints.encoder_only
        problem = replace(main, tracer=tracer, threat=replace(main.threat, eps=eps))
        short = replace(settings, steps=self._steps, precision="float32", batch_size=size)
        rival = Attack(problem, self._attack.samples, short, thorough)
        if settings is self._attack.settings:
            rival.search = self._attack.search.reused(problem, short) or rival.search
        return rival

    def _worded(self, what: str, rival: Scores, own: Scores) -> str:
        if not self._attack.problem.stops and self._wins(rival) <= self._wins(own):
            theirs, ours = (float(scores["score"].mean()) for scores in (rival, own))
            return f"{what} reached {theirs:.3g}, against the attack's {ours:.3g}."
        theirs, ours = self._wins(rival), self._wins(own)
        return f"{what} succeeded on {theirs:,} inputs, against the attack's {ours:,}."

    def _wins(self, scores: Scores) -> int:
        won = self._attack.problem.goal.succeeded(scores["score"], scores["clean_score"])
        return 0 if won is None else int(won.sum())


def _scores(outcomes: Iterable[Outcome]) -> Scores:
    return joined(outcome.scores for outcome in outcomes)

"""Short searches that an audit sets against its result, on a few of the inputs.

They serve the checks, and never change the result. The default attack tries other methods within
its own search, so it is only set against searches at a smaller eps.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from alma.problem.scores import Scores
from alma.search.attack import SCORING, Attack, Deltas
from alma.search.batch import Batch
from alma.search.best import Best
from alma.search.outcome import Outcome, scores_of
from alma.search.random_search import random_search
from alma.search.record import Record, total
from alma.search.searcher import Found
from alma.search.settings import Settings

_LADDER = (0.25, 0.5)
"""The smaller budgets at which the attack is repeated, as shares of eps."""


@dataclass(frozen=True)
class Rivals:
    """The scores of each search, for the inputs in `sample`."""

    sample: Sequence[int]
    ladder: dict[float, Scores]
    """At smaller budgets, by eps."""
    no_gradient: Scores | None = None
    default: Scores | None = None
    """Of a short default attack. Like `no_gradient`, it runs only if the user chose the method."""
    record: Record | None = None
    """That of the `default` attack."""


def _ladder_steps(budget: int) -> int:
    return min(max(budget // 20, 2), 20)


def tries(settings: Settings) -> int:
    return 16 if settings.encoder_only else min(max(settings.budget // 2, 32), 300)


def _default_steps(settings: Settings) -> int:
    return min(max(settings.budget // 4, 40), 100)


def cost_for_each(settings: Settings, with_ladder: bool) -> float:
    """Return about the steps that the rivals take for one input."""
    cost = with_ladder * len(_LADDER) * (_ladder_steps(settings.budget) + 1 + SCORING)
    if settings.is_default_method:
        return cost
    return cost + tries(settings) / 2 + _default_steps(settings) + 2 * SCORING


def run_rivals(attack: Attack, sample: Sequence[int], deltas: Deltas, with_ladder: bool) -> Rivals:
    eps = attack.problem.threat.eps
    ladder = {s * eps: _at(attack, s, sample, deltas) for s in _LADDER if with_ladder}
    if attack.settings.is_default_method:
        return Rivals(sample, ladder)
    outcomes = list(_default_attack(attack, sample))
    scores, record = scores_of(outcomes), total(outcome.record for outcome in outcomes)
    return Rivals(sample, ladder, _without_gradient(attack, sample), scores, record)


def _at(attack: Attack, share: float, sample: Sequence[int], deltas: Deltas) -> Scores:
    """Shrink the attack to a share of eps, and climb on."""
    threat = attack.problem.threat
    problem = replace(attack.problem, threat=replace(threat, eps=share * threat.eps))
    rival, steps = attack.under(problem), _ladder_steps(attack.settings.budget)

    def find(batch: Batch, rows: Sequence[int]) -> Found:
        start = batch.region.shrunk(deltas(rows).to(attack.device), share)
        return rival.search.carried_on(batch, start, steps, share)

    return scores_of(rival.try_out(sample, find))


def _without_gradient(attack: Attack, sample: Sequence[int]) -> Scores:
    def find(batch: Batch, _: Sequence[int]) -> Found:
        start = batch.region.at_full_budget(batch.noise("no gradient"))
        settings, first = attack.settings, Best(start, batch.judge(start))
        return Found(random_search(batch, first, tries(settings), settings.seed, 0.5).delta, [""])

    return scores_of(attack.try_out(sample, find))


def _default_attack(attack: Attack, sample: Sequence[int]) -> Iterable[Outcome]:
    chosen, tracer = attack.settings, copy.copy(attack.problem.tracer)
    tracer.encoder_only = tracer.model.hints.encoder_only
    problem = replace(attack.problem, tracer=tracer)
    settings = Settings(universal=chosen.universal, steps=_default_steps(chosen), seed=chosen.seed)
    rival = attack.like(problem, settings)
    rival.scored = sample
    for outcome in rival.try_out(sample, lambda batch, _: rival.search.run(batch)):
        # Scored again, on the very draws that the chosen method was.
        again = attack.measure(
            outcome.examples.original, outcome.indices, outcome.examples.attacked
        )
        yield replace(again, record=outcome.record)

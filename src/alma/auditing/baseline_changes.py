"""Try a baseline's stored changes on this run's model, and keep those that do more harm."""

from dataclasses import replace

from torch import Tensor

from alma.auditing.job import Job
from alma.auditing.per_eps import store_batch
from alma.auditing.store.shards import Shard, Shards
from alma.data.examples import Examples
from alma.problem.scores import Scores
from alma.search.attack import Attack, Deltas
from alma.search.outcome import Outcome, scores_of

METHOD = "the baseline’s change"
_ROUNDING = 1e-4
"""The relative gain by which the baseline's change must beat this run's. It is above rounding, so
that repeating a command changes nothing."""


def adopt_worse(job: Job, attack: Attack, shards: Shards, theirs: Deltas) -> None:
    """Replace each stored attack by the baseline's, where that does more harm to this model.

    Otherwise a new model that merely hides its gradient from the search would look more robust.
    """
    if job.settings.universal:
        _adopt_shared(job, attack, shards, theirs([]))
        return
    for shard in shards:
        new = _replayed(attack, shard, theirs)
        worse = _leads(attack, new.scores.cpu(), shard.scores)
        if worse.any():
            old = _replayed(attack, shard, shards.holding(new.indices, [shard]))
            old = replace(old, methods=shards.methods_of(shard.name))
            merged = old.with_rows(worse.to(attack.device), new, METHOD)
            _rewrite(job, attack, shards, shard, merged)


def _adopt_shared(job: Job, attack: Attack, shards: Shards, delta: Tensor) -> None:
    own = shards.scores()
    new = scores_of(attack.replay(own.index.tolist(), lambda _: delta)).cpu()
    ours = attack.problem.gain(own.score, own.clean_score).mean()
    theirs = attack.problem.gain(new.score, own.clean_score).mean()
    if theirs > ours + _ROUNDING * ours.abs():
        shards.write_shared(delta, attack.fitted, METHOD, shards.record_of(shards.universal))
        for shard in shards:
            outcome = _replayed(attack, shard, lambda _: delta)
            outcome = replace(outcome, methods=[METHOD] * len(outcome.indices))
            _rewrite(job, attack, shards, shard, outcome)


def _replayed(attack: Attack, shard: Shard, deltas: Deltas) -> Outcome:
    indices = shard.scores.index.tolist()
    parts = list(attack.replay(indices, deltas))
    return Outcome(indices, Examples.joined(part.examples for part in parts), scores_of(parts))


def _leads(attack: Attack, new: Scores, stored: Scores) -> Tensor:
    problem = attack.problem
    ours = problem.merit(stored)
    leads = (
        problem.merit(replace(new, clean_score=stored.clean_score)) > ours + _ROUNDING * ours.abs()
    )
    # A sampling model's least change is chosen to hold on other draws than these.
    if new.radius is not None and stored.radius is not None and not problem.tracer.random:
        leads |= new.radius < (1 - _ROUNDING) * stored.radius
    return leads


def _rewrite(job: Job, attack: Attack, shards: Shards, old: Shard, found: Outcome) -> None:
    scores = found.scores
    if old.scores.proved is not None:
        proved = old.scores.proved & ~job.goal.met(scores.score).cpu()
        scores = replace(scores, proved=proved, bound=old.scores.bound)
    shards.store.remove(shards.result)
    outcome = replace(found, scores=scores, record=shards.record_of(old.name))
    store_batch(job, attack, shards, outcome)

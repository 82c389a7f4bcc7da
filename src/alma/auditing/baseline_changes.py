"""Try a baseline's stored changes on this run's model, and keep those that do more harm."""

import torch
from torch import Tensor

from alma.auditing.job import Job
from alma.auditing.per_eps import store_batch
from alma.auditing.store.shards import Shards
from alma.problem.problem import Outcome
from alma.search.attack import Attack, Deltas, joined

METHOD = "the baseline’s change"
_ROUNDING = 1e-4
"""The share by which it must lead, so that a repeated command changes nothing."""


def adopt_worse(job: Job, attack: Attack, shards: Shards, earlier: Shards) -> None:
    """A search that a new build blinds would otherwise pass for a tougher model."""
    if job.settings.universal:
        _adopt_shared(job, attack, shards, earlier.perturbations([]))
        return
    theirs = earlier.finder()
    for name, stored in shards:
        indices = stored["index"].tolist()
        new = _replayed(attack, indices, theirs)
        worse = _leads(attack, new.scores, stored)
        if worse.any():
            old = _replayed(attack, indices, shards.holding(indices, [(name, stored)]))
            old = old.with_methods(shards.methods(name))
            _rewrite(job, attack, shards, name, stored, old.replaced(worse, new, METHOD))


def _adopt_shared(job: Job, attack: Attack, shards: Shards, delta: Tensor) -> None:
    own, _ = shards.scores()
    tried = attack.replay(own["index"].tolist(), lambda _: delta)
    new = joined(outcome.scores for outcome in tried)["score"].cpu()
    gains = [attack.problem.gain(score, own["clean_score"]).mean() for score in (new, own["score"])]
    if gains[0] > gains[1] + _ROUNDING * gains[1].abs():
        shards.write_shared(delta, attack.fitted, METHOD, shards.record_of(shards.universal))
        for name, stored in shards:
            outcome = _replayed(attack, stored["index"].tolist(), lambda _: delta)
            outcome = outcome.with_methods([METHOD] * len(outcome.indices))
            _rewrite(job, attack, shards, name, stored, outcome)


def _replayed(attack: Attack, indices: list[int], deltas: Deltas) -> Outcome:
    parts = list(attack.replay(indices, deltas))
    tensors, scores = joined(p.tensors for p in parts), joined(p.scores for p in parts)
    return Outcome(indices, tensors, scores)


def _leads(attack: Attack, new: dict[str, Tensor], stored: dict[str, Tensor]) -> Tensor:
    problem, clean = attack.problem, stored["clean_score"]
    ours, theirs = problem.gain(stored["score"], clean), problem.gain(new["score"].cpu(), clean)
    leads = theirs > ours + _ROUNDING * ours.abs()
    # A sampling model's least change is chosen to hold on other draws than these.
    if problem.threat.smallest and not problem.tracer.random:
        leads |= new["radius"].cpu() < (1 - _ROUNDING) * stored["radius"]
    return leads.to(attack.device)


def _rewrite(
    job: Job, attack: Attack, shards: Shards, name: str, stored: dict[str, Tensor], found: Outcome
) -> None:
    scores = dict(found.scores)
    if "proved" in stored:
        crossed = job.goal.met(scores["score"]).cpu()
        scores |= {
            "proved": torch.logical_and(stored["proved"], ~crossed),
            "bound": stored["bound"],
        }
    shards.store.remove(shards.result)
    outcome = Outcome(found.indices, found.tensors, scores, found.methods, shards.record_of(name))
    store_batch(job, attack, shards, outcome)

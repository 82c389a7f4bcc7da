"""What an audit adds for a goal with a second model: its answers, and its own frailty."""

from collections import Counter
from dataclasses import replace

from torch import nn

from alma.auditing.job import Job
from alma.auditing.side_budgets import SideBudgets
from alma.auditing.summary import AnswerChange, WithoutModel
from alma.model import Autoencoder
from alma.problem.goals.goal import Goal
from alma.problem.scores import Scores
from alma.rows import evenly_spaced
from alma.search.attack import Attack
from alma.search.outcome import scores_of
from alma.search.settings import Settings

_MOST_LISTED = 200


def answer_changes(goal: Goal, scores: Scores) -> tuple[AnswerChange, ...]:
    won = goal.succeeded(scores.score, scores.clean_score)
    if won is None or scores.answer is None or scores.clean_answer is None:
        return ()
    pairs = zip(scores.clean_answer[won].tolist(), scores.answer[won].tolist(), strict=True)
    return tuple(
        AnswerChange(goal.classes[before], goal.classes[after], count)
        for (before, after), count in Counter(pairs).most_common(_MOST_LISTED)
    )


def without_model(job: Job, attack: Attack, scores: Scores) -> WithoutModel | None:
    """Give the same attacker the second model alone, on some of the same inputs."""
    count, given, goal = SideBudgets(attack).without_model, attack.settings, job.goal
    if not count:
        return None
    own = scores.rows(scores.index.new_tensor(evenly_spaced(len(scores), count)))
    nothing = Autoencoder(nn.Identity(), value_range=(0, 1) if job.samples.bounded else None)
    settings = Settings(steps=given.budget, seed=given.seed, batch_size=attack.batches.size)
    if attack.by_queries:
        settings = replace(settings, queries=given.query_budget)
    threat = replace(attack.problem.threat, smallest=False)
    bare = replace(job, model=nothing, settings=settings, threats=(threat,), plan=None)
    with replace(bare, transfer_from=None).traced() as tracer:
        tracer.device = attack.device
        alone = bare.attack(tracer)
        alone.scored = own.index.tolist()
        found = scores_of(alone.run(alone.scored)).cpu()
    counts: list[int] = []
    for side in (found, own) if goal.threshold is not None else ():
        candidates = ~goal.met(side.clean_score)
        counts += [int((goal.met(side.score) & candidates).sum()), int(candidates.sum())]
    return WithoutModel(len(own), float(found.score.mean()), float(own.score.mean()), *counts)

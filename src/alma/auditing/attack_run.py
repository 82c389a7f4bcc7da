"""Attack the inputs, and gather the results where the data is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from alma.auditing.attack_result import AttackResult
from alma.auditing.job import Job
from alma.auditing.timing import Clock, measured_plan
from alma.errors import AlmaError
from alma.model.ledger import OutOfTime
from alma.problem.problem import Outcome
from alma.progress import Progress
from alma.search.attack import Attack, joined
from alma.search.batch import Batch
from alma.search.checks import MIXES_ROWS
from alma.search.record import Record
from alma.search.search import Found


def run_attack(job: Job, progress: Progress) -> tuple[AttackResult, list[str]]:
    """Also return what the caller should be warned of."""
    with job.traced() as tracer:
        if job.settings.time:
            job = replace(job, plan=measured_plan(job, tracer, Attack.work))
        attack = job.attack(tracer)
        clock = Clock(job, tracer, attack.work(), "attack")
        clock.hurries, attack.on_pace = job.plan is not None, clock.on_pace
        warnings = [MIXES_ROWS] if tracer.depends_on_batch else []
        if job.plan and job.plan.is_sample:
            warnings.append(f"{job.plan.sentence()} The result’s `indices` name them.")
        elif job.plan:
            job.reporter.announce(job.plan.sentence())
        result = _gathered(attack, _outcomes(attack, clock, progress, warnings))
    return result, warnings


def _outcomes(
    attack: Attack, clock: Clock, progress: Progress, warnings: list[str]
) -> Iterator[Outcome]:
    def find(batch: Batch, rows: Sequence[int]) -> Found:
        steps = clock.steps_for_next_batch(attack.settings.budget)
        clock.skip(attack.work(len(rows)))
        return attack.search.run(batch, budget=steps)

    sampled = len(attack.scored) + len(attack.fitted) < len(attack.samples)
    try:
        with attack.ledger.until(clock.deadline):
            indices = attack.scored if sampled else range(len(attack.samples))
            yield from attack.run(indices, progress, find)
    except OutOfTime:
        warnings.append(
            "The time ran out, so the search was cut short, and inputs may be missing. The "
            "result’s `indices` name those that it has. Give it more time."
        )
        if last := attack.cut_short():
            yield last


def _gathered(attack: Attack, outcomes: Iterator[Outcome]) -> AttackResult:
    home, parts, methods, record = attack.samples.device, [], list[str](), Record()
    for outcome in outcomes:
        attacked, indices = outcome.tensors["attacked"], torch.tensor(outcome.indices)
        own = {"adversarial": attacked, "perturbation": attacked - outcome.tensors["original"]}
        own |= outcome.scores | {"indices": indices}
        parts.append({name: value.to(home) for name, value in own.items()})
        methods += outcome.methods
        record += outcome.record
    if not parts:
        raise AlmaError("The time ran out before one input was attacked. Give more.")
    pictures = ("adversarial", "perturbation") if attack.samples.own_size else ()
    listed = {name: [row for part in parts for row in part.pop(name)] for name in pictures}
    found: dict[str, Any] = joined(parts) | listed
    del found["clean_damage"]
    if attack.shared:
        delta, record = attack.shared.delta.to(home), attack.shared.record
        found["perturbation"] = attack.problem.threat.apply(torch.zeros_like(delta), None, delta)
    goal = attack.problem.goal
    return AttackResult(
        **found,
        held_out=~torch.isin(found["indices"].cpu(), torch.tensor(attack.fitted)).to(home),
        names=tuple(map(attack.samples.name, found["indices"].tolist())),
        data_notes=attack.samples.notes,
        methods=tuple(methods),
        blockers=attack.blockers(record),
        succeeded=goal.succeeded(found["score"], found["clean_score"]),
        already=None if goal.threshold is None else goal.met(found["clean_score"]),
    )

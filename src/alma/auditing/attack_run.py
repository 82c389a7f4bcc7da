"""Attack the inputs, and gather the results where the data is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma.auditing.attack_result import AttackResult
from alma.auditing.job import Job
from alma.auditing.timing import Clock, measured_plan
from alma.errors import AlmaError
from alma.model.ledger import OutOfTime
from alma.problem.scores import Scores
from alma.progress import Progress
from alma.search.attack import Attack
from alma.search.batch import Batch
from alma.search.checks import MIXES_ROWS
from alma.search.outcome import Outcome
from alma.search.record import Record
from alma.search.searcher import Found


def run_attack(job: Job, progress: Progress) -> tuple[AttackResult, list[str]]:
    """Attack the job's inputs, and return the result with any warnings for the caller."""
    with job.traced() as tracer:
        if job.settings.time:
            job = replace(job, plan=measured_plan(job, tracer, Attack.work))
        attack = job.attack(tracer)
        clock = Clock(job, tracer, attack.work())
        clock.hurries, attack.on_pace = job.plan is not None, clock.on_pace
        warnings = [MIXES_ROWS] if tracer.depends_on_batch else []
        if job.plan and job.plan.is_sample:
            warnings.append(f"{job.plan.sentence()} The result’s `indices` name them.")
        elif job.plan:
            job.reporter.announce(job.plan.sentence())
        result = _gathered(attack, _outcomes(attack, clock, progress, warnings), job.data_notes)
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


def _as_given(attack: Attack, attacked: Tensor) -> Tensor:
    """Undo the model's own scaler, so that the user's pipeline can be given these inputs."""
    table = attack.samples.table
    if table is None or attack.problem.tracer.model.about.scaler is None:
        return attacked
    columns_last = attacked.double().movedim(table.column_axis + 1, -1)
    values = columns_last * table.std.to(attacked.device) + table.mean.to(attacked.device)
    return values.movedim(-1, table.column_axis + 1)


def _gathered(attack: Attack, outcomes: Iterator[Outcome], notes: Sequence[str]) -> AttackResult:
    home, goal = attack.samples.device, attack.problem.goal
    parts, attacked, changes = [], [], []
    methods, record = list[str](), Record()
    for outcome in outcomes:
        parts.append(outcome.scores.map(lambda values: values.to(home)))
        attacked.append(outcome.examples.attacked.to(home))
        changes.append(outcome.examples.change.to(home))
        methods += outcome.methods
        record += outcome.record
    if not parts:
        raise AlmaError("The time ran out before one input was attacked. Give more.")

    def stacked(batches: list[Tensor]) -> Any:
        if attack.samples.own_size or attack.samples.mixed:
            return [picture for batch in batches for picture in batch]
        return torch.cat(batches)

    def named(answers: Tensor | None) -> tuple[str, ...]:
        return () if answers is None else tuple(goal.classes[n] for n in answers.tolist())

    scores, perturbation = Scores.joined(parts), stacked(changes)
    if attack.shared:
        delta, record = attack.shared.delta.to(home), attack.shared.record
        perturbation = attack.problem.threat.apply(torch.zeros_like(delta), None, delta)
    return AttackResult(
        adversarial=stacked([_as_given(attack, batch) for batch in attacked]),
        perturbation=perturbation,
        damage=scores.damage,
        noise_damage=scores.noise_damage,
        held_out=~torch.isin(scores.index.cpu(), torch.tensor(attack.fitted)).to(home),
        methods=tuple(methods),
        blockers=attack.blockers(record),
        score=scores.score,
        clean_score=scores.clean_score,
        noise_score=scores.noise_score,
        indices=scores.index,
        succeeded=goal.succeeded(scores.score, scores.clean_score),
        already=None if goal.threshold is None else goal.met(scores.clean_score),
        radius=scores.radius,
        win_rate=scores.win_rate,
        delay=scores.delay,
        answers=named(scores.answer),
        clean_answers=named(scores.clean_answer),
        names=tuple(map(attack.samples.name, scores.index.tolist())),
        data_notes=tuple(notes),
        queries=record.queries if attack.by_queries else None,
    )

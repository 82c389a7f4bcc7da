"""An audit's summary over all its eps, with the worst cases for its report."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from alma.auditing import png_export
from alma.auditing.incident_results import series_of
from alma.auditing.job import Job
from alma.auditing.listing import squared_errors
from alma.auditing.side_budgets import WORST_CASES, SideBudgets
from alma.auditing.store import contents, files
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summary import BudgetResult, Case, Summary
from alma.data.examples import Examples
from alma.data.image import similarity
from alma.data.table.scaled_column import Column
from alma.model import Tracer
from alma.paper.conditioning.measured import Conditioning
from alma.problem.scores import Scores
from alma.progress import Progress, part_of
from alma.search.attack import SCORING, Attack
from alma.search.fidelity import unexplained
from alma.search.settings import Settings
from alma.tensor_files import write_tensors


def summarise(
    job: Job,
    tracer: Tracer,
    store: RunStore,
    results: list[BudgetResult],
    unfinished: bool,
    progress: Progress,
    with_kappa: bool = True,
) -> Summary:
    shards = Shards.at(store, max(result.eps for result in results))
    scores = shards.scores()
    gains = job.goal.gain(scores.score, scores.clean_score)
    if (won := job.goal.succeeded(scores.score, scores.clean_score)) is not None:
        gains = gains.where(won if won.any() else ~job.goal.met(scores.clean_score), -math.inf)
    order = gains.argsort(descending=True, stable=True)[:WORST_CASES]
    worst = scores.index[order].tolist()
    attack = job.attack(tracer, shards.number)
    with tracer.ledger.reporting(part_of(progress, 0, 0.5), SCORING * len(worst)):
        cases = [case.examples for case in attack.replay(worst, shards.holding(worst), True)]
    examples, of_worst = Examples.joined(_of_one_size(cases)), scores.rows(order)
    figures = {
        "damage": of_worst.damage,
        "score": of_worst.score,
        "clean_score": of_worst.clean_score,
    }
    write_tensors(store.output(contents.EXAMPLES_FILE), examples.named() | figures)
    clean_error = float(squared_errors(job, scores.index, scores.clean_error).mean())
    origin = job.origin(tracer)
    steps = max(result.steps or job.settings.budget for result in results)
    left = unexplained(attack, scores, least_variance=255**-2)
    return Summary(
        format=files.FORMAT,
        trusted=not unfinished and all(result.trusted for result in results),
        results=tuple(results),
        warnings=tuple(dict.fromkeys(_warnings(job, tracer))),
        clean_psnr=similarity.psnr(clean_error) if job.has_psnr else None,
        input_shape=job.samples.shape,
        pictures=job.samples.are_pictures,
        worst_cases=tuple(map(job.samples.name, worst)),
        conditioning=_conditioning(
            job, attack, with_kappa and not unfinished, part_of(progress, 0.5, 0.5)
        ),
        origin=replace(origin, settings=origin.settings | {"steps": steps}),
        sample_rate=job.samples.sample_rate,
        explained=None if left is None else 1 - left,
        column_axis=job.column_axis,
        columns=_columns(job),
        worst=_cases(job, of_worst, examples),
        unfinished=unfinished,
        plan=job.plan,
        series=series_of(job),
    )


def _conditioning(job: Job, attack: Attack, wanted: bool, progress: Progress) -> Conditioning:
    """Measure as much of κ as is asked for, or costs little."""
    settings, shares = job.settings, SideBudgets(attack)
    wanted = wanted and not job.model.is_closed
    asked = settings.estimator != Settings.estimator or settings.kappa_cap is not None
    layers = wanted and (asked or shares.pays_for_weights)
    halves = wanted and (asked or shares.pays_for_jacobians)
    return job.conditioning(attack.problem.tracer, progress, layers, halves)


def _columns(job: Job) -> tuple[Column, ...]:
    table = job.samples.table
    return tuple(map(Column, table.names, table.mean.tolist(), table.std.tolist())) if table else ()


def _cases(job: Job, scores: Scores, examples: Examples) -> tuple[Case, ...]:
    def decibels(lengths: Tensor, row: int) -> float | None:
        error = float(squared_errors(job, scores.index, lengths)[row])
        return similarity.psnr(error) if job.has_psnr else None

    def detail(name: str, row: int) -> float | None:
        return float(examples.details[name][row]) if name in examples.details else None

    def named(answers: Tensor | None, row: int) -> str:
        return "" if answers is None else job.goal.classes[int(answers[row])]

    return tuple(
        Case(
            score=float(scores.score[row]),
            clean_score=float(scores.clean_score[row]),
            psnr=decibels(scores.error_to_original, row),
            clean_psnr=decibels(scores.clean_error, row),
            real_score=detail("real_score", row),
            real_clean_score=detail("real_clean_score", row),
            answer=named(scores.answer, row),
            clean_answer=named(scores.clean_answer, row),
        )
        for row in range(len(scores))
    )


def _of_one_size(cases: list[Examples]) -> Iterator[Examples]:
    """Keep the centre that all the pictures have. Resizing would blur the change."""
    sides = [min(case.original.shape[axis] for case in cases) for axis in (-2, -1)]

    def centre(pictures: Tensor) -> Tensor:
        for axis, side in zip((2, 3), sides, strict=True) if pictures.ndim == 4 else ():
            pictures = pictures.narrow(axis, (pictures.shape[axis] - side) // 2, side)
        return pictures

    return (case.map(centre) for case in cases)


def _warnings(job: Job, tracer: Tracer) -> Iterator[str]:
    yield from job.model.about.warnings
    if job.plan and job.plan.is_sample:
        yield job.plan.sentence()
    if tracer.encoder_only:
        yield "The search used the encoder alone. One through the decoder may do more damage."
    if tracer.mixes_rows and not tracer.depends_on_batch:
        yield "The model rounds a whole batch at one scale, so its rounding depends on the batch."
    if job.samples.bounded and 0 < job.samples.probe().max() <= 1.001 / 255:
        yield "The inputs are almost black. If they are masks of 0 and 1, save them as floats."
    if job.export_png and not all(map(png_export.can_hold, job.budgets)):
        yield "An eps under one grey level (1/255) cannot be kept in a PNG file, so it has none."

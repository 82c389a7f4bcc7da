"""Run an audit into a folder, picking up whatever is already finished there."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from alma.analysis.conditioning import profile
from alma.errors import AlmaError
from alma.model import Tracer, traced
from alma.problem import Scorer
from alma.progress import Progress, part_of, silent
from alma.results import BudgetResult, Summary, quality
from alma.runs import png
from alma.runs.job import Job
from alma.runs.per_eps import attack_remaining, checked_count, conclude
from alma.search import Batches, Campaign
from alma.store import files as storage
from alma.store import run_store as runs
from alma.store.run_store import Shards
from alma.threats.threat import Threat

_WORST_CASES = 4
_COLUMNS = ("damage", "noise_damage", "amplification", "input_error", "ssim", "png_damage")


class Audit:
    """A finished audit. `summary` holds what `summary.json` does."""

    def __init__(self, folder: Path, scratch: TemporaryDirectory[str] | None = None) -> None:
        self._folder, self._scratch = folder, scratch
        self.summary = runs.read_result(folder / runs.SUMMARY_FILE, Summary)

    @property
    def results(self) -> tuple[BudgetResult, ...]:
        """One entry for each eps."""
        return self.summary.results

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the run folder, and return the path of its report."""
        runs.copy_run(self._folder, Path(folder), overwrite)
        return Path(folder) / runs.REPORT_FILE


def run_audit(job: Job, folder: Path | None, overwrite: bool, progress: Progress = silent) -> Audit:
    scratch = None
    if folder is None:
        scratch = TemporaryDirectory(prefix="alma-")
        folder = Path(scratch.name)
    work_on(job, folder, overwrite, progress)
    return Audit(folder, scratch)


def work_on(job: Job, folder: Path, overwrite: bool, progress: Progress) -> None:
    """Do this worker's part. The first worker also writes the summary and the report."""
    if job.export_png and not job.samples.are_pictures:
        raise AlmaError(
            "Only grey or colour pictures can be written as PNG. Leave that option out."
        )
    with traced(job.model, job.samples.probe(), job.settings.encoder_only) as tracer:
        job.claim(tracer, folder, "audit", overwrite)
        results = _all_budgets(job, tracer, folder, part_of(progress, 0, 0.95))
        if not job.workers.leads:
            return
        _write_table(job, folder)
        runs.write_result(folder / runs.SUMMARY_FILE, _summarise(job, tracer, folder, results))
    finish(folder)
    progress(1)


def finish(folder: Path) -> None:
    from alma.report import write_report  # Matplotlib is slow to import

    write_report(folder)


def _all_budgets(job: Job, tracer: Tracer, folder: Path, progress: Progress) -> list[BudgetResult]:
    batches = Batches.suited_to(job.samples.shape, tracer.device, job.batch_size)
    results: dict[float, BudgetResult] = {}
    searching = len(job.samples) / (len(job.samples) + 0.7 * checked_count(job))
    for position, eps in enumerate(sorted(job.budgets)):
        number, part = (
            job.budgets.index(eps),
            part_of(progress, position / len(job.budgets), 1 / len(job.budgets)),
        )
        finished = folder / "progress" / f"{number:02}-result.json"
        if not job.workers.from_leader(finished.exists):
            campaign, shards = (
                Campaign(tracer, job.samples, job.settings, eps, batches),
                Shards(folder, number),
            )
            attack_remaining(job, campaign, shards, part_of(part, 0, searching))
            if job.workers.leads:
                smaller = results[max(results)] if results else None
                checking = part_of(part, searching, 1 - searching)
                runs.write_result(finished, conclude(job, campaign, shards, smaller, checking))
        if job.workers.leads:
            results[eps] = runs.read_result(finished, BudgetResult)
    return [results[eps] for eps in job.budgets if eps in results]


def _write_table(job: Job, folder: Path) -> None:
    def rows() -> Iterator[list[Any]]:
        for number, eps in enumerate(job.budgets):
            scores, methods = Shards(folder, number).scores()
            columns = {name: values.tolist() for name, values in scores.items()}
            for row, index in enumerate(columns["index"]):
                error = columns["damage"][row] ** 2 / job.samples.values_each
                values = [columns[name][row] if name in columns else None for name in _COLUMNS]
                values.append(quality.psnr(error) if job.samples.bounded else None)
                rounded = [value and float(f"{value:.7g}") for value in values]
                yield [index, job.samples.name(index), eps, *rounded, methods[row]]

    header = ["index", "name", "eps", *_COLUMNS, "psnr", "method"]
    runs.write_table(folder / runs.TABLE_FILE, header, rows())


def _summarise(job: Job, tracer: Tracer, folder: Path, results: list[BudgetResult]) -> Summary:
    largest = max(job.budgets)
    shards = Shards(folder, job.budgets.index(largest))
    scores, _ = shards.scores()
    order = (
        scores["damage"].nan_to_num(math.inf).argsort(descending=True, stable=True)[:_WORST_CASES]
    )
    worst = scores["index"][order].tolist()
    deltas = shards.perturbations(worst)
    cases = [
        example(job, tracer, index, deltas[row % len(deltas)][None], largest)
        for row, index in enumerate(worst)
    ]
    examples = {name: torch.cat([case[name] for case in cases]) for name in cases[0]}
    storage.write_tensors(
        folder / runs.EXAMPLES_FILE, examples | {"damage": scores["damage"][order]}
    )
    clean_error = float(scores["clean_error"].square().mean()) / job.samples.values_each
    image = job.samples.take([0])
    return Summary(
        format=runs.FORMAT,
        trusted=all(result.trusted for result in results),
        results=tuple(results),
        warnings=tuple(_warnings(job, tracer)),
        clean_psnr=quality.psnr(clean_error) if job.samples.bounded else None,
        input_shape=job.samples.shape,
        pictures=job.samples.are_pictures,
        worst_cases=tuple(map(job.samples.name, worst)),
        conditioning=profile(tracer, image, job.settings.estimator, job.settings.kappa_cap),
        origin=job.origin(tracer, "audit"),
    )


def example(job: Job, tracer: Tracer, index: int, delta: Tensor, eps: float) -> dict[str, Tensor]:
    """Return one attacked input and both reconstructions, for a report's pictures."""
    clean = job.samples.take([index]).to(tracer.device)
    scorer = Scorer(tracer, clean, [index], job.settings.seed, draws=1)
    attacked = Threat(job.settings.norm, eps, job.samples.bounded).apply(clean, delta.to(clean))
    return {
        "original": clean,
        "attacked": attacked,
        "original_output": scorer.reconstruct(clean),
        "attacked_output": scorer.reconstruct(attacked),
    }


def _warnings(job: Job, tracer: Tracer) -> Iterator[str]:
    if tracer.encoder_only:
        yield "The search used the encoder alone. One through the decoder may do more damage."
    if tracer.mixes_rows:
        yield (
            "The model's output for one input depends on the others in its batch, and so do these "
            "figures. Use the batch size that you deploy with (--batch-size)."
        )
    if job.samples.bounded and 0 < job.samples.probe().max() <= 1.001 / 255:
        yield "The inputs are almost black. If they are masks of 0 and 1, save them as floats."
    if job.export_png and not all(map(png.can_hold, job.budgets)):
        yield "An eps under one grey level (1/255) cannot be kept in a PNG file, so it has none."

"""Run an audit into a folder, picking up whatever is already finished there."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from alma.analysis.checks import unexplained
from alma.analysis.proofs.prover import Prover
from alma.errors import AlmaError
from alma.model import Tracer
from alma.progress import Progress, part_of, silent
from alma.results import BudgetResult, Summary, quality
from alma.results.summary import Case, Column
from alma.runs import baseline, png
from alma.runs.gate import Gate
from alma.runs.job import PROVED_NETWORK, Job
from alma.runs.listing import squared_errors, write_attacked_tables, write_listing
from alma.runs.per_eps import attack_remaining, checked_count, conclude, still_holds
from alma.runs.proof import prover_or_refusal
from alma.search.attack import joined
from alma.store import contents, files
from alma.store.run_store import RunStore
from alma.store.shards import Shards

_WORST_CASES = 4
_NO_GATE = Gate()


class Audit:
    """A finished audit. `summary` holds what `summary.json` does."""

    def __init__(
        self,
        folder: Path,
        scratch: TemporaryDirectory[str] | None = None,
        inputs: Sequence[Path] = (),
    ) -> None:
        self._store, self._scratch, self._inputs = RunStore(folder), scratch, inputs
        self.summary = files.read_result(folder / contents.SUMMARY_FILE, Summary)

    @property
    def results(self) -> tuple[BudgetResult, ...]:
        """One entry for each eps."""
        return self.summary.results

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the run folder, and return the path of its report."""
        self._store.copy_to(Path(folder), overwrite, self._inputs)
        return Path(folder) / contents.REPORT_FILE


def run_audit(
    job: Job,
    folder: Path | None,
    overwrite: bool,
    progress: Progress = silent,
    gate: Gate = _NO_GATE,
) -> Any:
    """Do this worker's part. The first worker also writes the report, and gets the `Audit`."""
    if job.export_png and not job.samples.are_pictures:
        raise AlmaError(
            "Only grey or colour pictures can be written as PNG. Leave that option out."
        )
    if job.export_png and job.samples.own_size:
        job = replace(job, threats=tuple(map(png.in_whole_levels, job.threats)))
    gate.check(job)
    earlier = baseline.opened_for(job, gate.baseline, folder) if gate.baseline else None
    scratch = None
    if folder is None:
        scratch = TemporaryDirectory(prefix="alma-")
        folder = Path(scratch.name)
    with job.traced() as tracer, ExitStack() as held:
        prover, refusal = prover_or_refusal(job, tracer)
        # Scoring a stored attack again would not show that a stored proof still holds.
        proved = {PROVED_NETWORK: prover and prover.network.digest()}
        claim = job.claimed(tracer, folder, "audit", overwrite, job.proving, **proved)
        store = held.enter_context(claim)
        results = _all_budgets(job, tracer, store, prover, part_of(progress, 0, 0.95))
        if not job.workers.leads:
            return None
        write_listing(job, store)
        if job.samples.table:
            write_attacked_tables(job, store)
        summary = replace(_summarise(job, tracer, store, results), proof_refusal=refusal)
        if earlier:
            summary = replace(summary, baseline=baseline.beside(job, store, earlier))
        finish(store, replace(summary, gate=gate.rulings(summary)))
        progress(1)
        return Audit(folder, scratch, job.files)


def finish(store: RunStore, summary: object) -> None:
    from alma.report import write_page  # Matplotlib is slow to import

    files.write_result(store.output(contents.SUMMARY_FILE), summary)
    write_page(store)


def _all_budgets(
    job: Job, tracer: Tracer, store: RunStore, prover: Prover | None, progress: Progress
) -> list[Any]:
    numbers, leads = sorted(range(len(job.threats)), key=job.budgets.__getitem__), job.workers.leads
    parts = [(job.attack(tracer, n, thorough=True), Shards(store, n)) for n in numbers]
    if leads and not all(still_holds(job, *part) for part in parts):
        store.clear()
    searching = len(job.samples) / (len(job.samples) + 0.7 * checked_count(job))
    for position, (attack, shards) in enumerate(parts):
        part = part_of(progress, position / len(parts), 1 / len(parts))
        attack_remaining(job, attack, shards, prover, part_of(part, 0, searching))
        if leads and not store.has(shards.result):
            smaller = parts[position - 1][1] if position else None
            result = conclude(job, attack, shards, smaller, part_of(part, searching, 1 - searching))
            files.write_result(store.output(shards.result), result)
    finished = (store.folder / Shards(store, n).result for n in sorted(numbers) if leads)
    return [files.read_result(path, BudgetResult) for path in finished]


def _summarise(job: Job, tracer: Tracer, store: RunStore, results: list[BudgetResult]) -> Summary:
    shards = Shards(store, job.budgets.index(max(job.budgets)))
    scores, _ = shards.scores()
    gains = job.goal.gain(scores["score"], scores["clean_score"])
    if (won := job.goal.succeeded(scores["score"], scores["clean_score"])) is not None:
        gains = gains.where(won if won.any() else ~job.goal.met(scores["clean_score"]), -math.inf)
    order = gains.argsort(descending=True, stable=True)[:_WORST_CASES]
    worst = scores["index"][order].tolist()
    attack = job.attack(tracer, shards.number)
    cases = attack.replay(worst, shards.holding(worst), True)
    examples = joined(_of_one_size([case.tensors for case in cases]))
    examples |= {name: scores[name][order] for name in ("damage", "score", "clean_score")}
    files.write_tensors(store.output(contents.EXAMPLES_FILE), examples)
    clean_error = float(squared_errors(job, scores, "clean_error").mean())
    origin = job.origin(tracer, "audit")
    steps = max(result.steps or job.settings.budget for result in results)
    return Summary(
        format=files.FORMAT,
        trusted=all(result.trusted for result in results),
        results=tuple(results),
        warnings=tuple(dict.fromkeys(_warnings(job, tracer))),
        clean_psnr=quality.psnr(clean_error) if job.samples.bounded else None,
        input_shape=job.samples.shape,
        pictures=job.samples.are_pictures,
        worst_cases=tuple(map(job.samples.name, worst)),
        conditioning=job.conditioning(tracer),
        origin=replace(origin, settings=origin.settings | {"steps": steps}),
        sample_rate=job.samples.sample_rate,
        explained=1 - unexplained(attack, scores, least_variance=255**-2),
        column_axis=job.column_axis,
        columns=_columns(job),
        worst=_figures_of(job, {name: v[order] for name, v in scores.items()}, examples),
    )


def _columns(job: Job) -> tuple[Column, ...]:
    table = job.samples.table
    return tuple(map(Column, table.names, table.mean.tolist(), table.std.tolist())) if table else ()


def _figures_of(
    job: Job, scores: dict[str, Tensor], examples: dict[str, Tensor]
) -> tuple[Case, ...]:
    names = ("score", "clean_score", "real_score", "real_clean_score")
    figures = {name: examples[name].tolist() for name in names if name in examples}
    if job.samples.bounded:
        for name, error in (("psnr", "error_to_original"), ("clean_psnr", "clean_error")):
            figures[name] = [*map(quality.psnr, squared_errors(job, scores, error).tolist())]
    rows = range(len(scores["index"]))
    return tuple(Case(**{name: values[row] for name, values in figures.items()}) for row in rows)


def _of_one_size(cases: list[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Keep the centre that all the pictures have. Resizing would blur the change."""
    sides = [min(case["original"].shape[axis] for case in cases) for axis in (-2, -1)]

    def centre(pictures: Tensor) -> Tensor:
        for axis, side in zip((2, 3), sides, strict=True) if pictures.ndim == 4 else ():
            pictures = pictures.narrow(axis, (pictures.shape[axis] - side) // 2, side)
        return pictures

    return ({name: centre(tensor) for name, tensor in case.items()} for case in cases)


def _warnings(job: Job, tracer: Tracer) -> Iterator[str]:
    yield from job.model.about.warnings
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

"""Run an audit into a folder, picking up whatever is already finished there."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from alma.auditing import baseline, png_export
from alma.auditing.baseline_changes import adopt_worse
from alma.auditing.conclusion import conclude, conclude_unfinished
from alma.auditing.gate import Gate
from alma.auditing.job import PROVED_NETWORK, Job
from alma.auditing.listing import write_attacked_tables, write_listing
from alma.auditing.open_inputs import write_open_inputs
from alma.auditing.per_eps import SCORES_DIFFER, attack_remaining, still_holds, store_best_so_far
from alma.auditing.side_budgets import SideBudgets
from alma.auditing.store import contents, files
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summarising import summarise
from alma.auditing.summary import BudgetResult, Summary
from alma.auditing.timing import Clock, measured_plan, stored_plan
from alma.durations import in_words
from alma.errors import AlmaError
from alma.model import Tracer
from alma.model.ledger import OutOfTime
from alma.progress import Progress, part_of, silent
from alma.proofs.proof_run import prover_or_refusal
from alma.proofs.prover import Prover
from alma.search.attack import Attack
from alma.search.time_plan import TimePlan
from alma.serialising import to_plain
from alma.text import printable

_NO_GATE = Gate()
REPORTING = 3
"""About the seconds that writing a report takes."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after a report of the best so far has been written."""

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self.summary = summary


class Audit:
    """A finished audit. `summary` holds what `summary.json` does."""

    def __init__(self, folder: Path, scratch: TemporaryDirectory[str] | None, job: Job) -> None:
        self._store, self._scratch = RunStore(folder), scratch
        self._claim, self._reporter = job.claim(False), job.reporter
        self.summary = files.read_result(folder / contents.SUMMARY_FILE, Summary)

    def __repr__(self) -> str:
        doubt = "" if self.summary.trusted or self.summary.is_replay else " Not to be trusted."
        return f"<Audit: {printable(self._reporter.verdict(self.summary))}{doubt}>"

    def _repr_html_(self) -> str:
        return self._reporter.first_screen(self._store, self.summary)

    @property
    def folder(self) -> Path:
        """Where it is stored. Without `out`, that is a temporary folder."""
        return self._store.folder

    @property
    def results(self) -> tuple[BudgetResult, ...]:
        """One entry for each eps."""
        return self.summary.results

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the run folder, and return the path of its report."""
        self._store.copy_to(Path(folder), replace(self._claim, overwrite=overwrite))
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
    if job.proving.prove and job.settings.time:
        raise AlmaError(
            "The time of a proof cannot be planned. Give --steps in the place of --time, and "
            "shorten the proof with --splits."
        )
    if job.export_png and job.samples.own_size:
        job = replace(
            job, threats=tuple(png_export.for_copies(t, job.samples) for t in job.threats)
        )
    gate.check(job)
    earlier = None
    if gate.baseline:
        earlier, job = baseline.opened_for(job, gate.baseline, folder)
    scratch = None
    if folder is None:
        scratch = TemporaryDirectory(prefix="alma-")
        folder = Path(scratch.name)
    with job.traced() as tracer, ExitStack() as held:
        prover, refusal = prover_or_refusal(job.attack(tracer), job.proving)
        # Scoring a stored attack again would not show that a stored proof still holds.
        more = {PROVED_NETWORK: prover and prover.digest, "plan": to_plain(job.plan)}
        if job.settings.time and not overwrite:
            more["time"] = _time_of_unfinished(folder) or job.settings.time
        store = held.enter_context(
            job.claimed(tracer, folder, "audit", overwrite, job.proving, **more)
        )
        run = _Run(job, tracer, store, prover, earlier)
        stop: BaseException | None = None
        try:
            run.attack_and_conclude(progress)
        except OutOfTime as error:
            stop = error
        except KeyboardInterrupt as error:
            if scratch or not job.workers.leads:
                raise
            stop = error
        if not job.workers.leads:
            return None
        summary = replace(run.summary(stop, progress), proof_refusal=refusal)
        if earlier and not stop:
            summary = replace(summary, baseline=baseline.beside(job, store, earlier))
        summary = replace(summary, gate=gate.rulings(summary))
        finish(job, store, summary)
        if isinstance(stop, KeyboardInterrupt):
            raise Interrupted(summary)
        progress(1)
        return Audit(folder, scratch, job)


def _time_of_unfinished(folder: Path) -> float | None:
    """Return the time that a run was first given, if it may carry on with another."""
    store = RunStore(folder)
    if not store.has(contents.RUN_FILE) or store.record()["kind"] != "audit":
        return None
    summary = folder / contents.SUMMARY_FILE
    if store.has(contents.SUMMARY_FILE) and not files.read_result(summary, Summary).unfinished:
        return None
    return store.record()["identity"].get("time")


def finish(job: Job, store: RunStore, summary: object) -> None:
    files.write_result(store.output(contents.SUMMARY_FILE), summary)
    job.reporter.write_page(store)


def work_of_audit(attack: Attack, budgets: int) -> float:
    shares = SideBudgets(attack)
    return budgets * (attack.work() + shares.cost()) + shares.cost_of_summary()


class _Run:
    """The attacks of one audit, from the smallest eps to the largest."""

    def __init__(
        self,
        job: Job,
        tracer: Tracer,
        store: RunStore,
        prover: Prover | None,
        earlier: baseline.Finished | None,
    ) -> None:
        self._tracer, self._store, self._prover = tracer, store, prover
        self._earlier = earlier
        numbers = sorted(range(len(job.threats)), key=job.budgets.__getitem__)
        self._shards = [Shards(store, number) for number in numbers]
        checked = (still_holds(job, job.attack(tracer, s.number), s) for s in self._shards)
        if job.workers.leads and not all(checked):
            store.discard(SCORES_DIFFER, job.reporter.warn)
        is_new = not store.has(contents.PLAN_FILE)
        plans = job.settings.time and job.plan is None
        if plans:
            job = replace(job, plan=stored_plan(job, store, lambda: self._plan(job)))
        if job.plan and job.workers.leads:
            job.reporter.announce(job.plan.sentence())
        self._job, self._attacks = job, [job.attack(tracer, number) for number in numbers]
        self._work = work_of_audit(self._attacks[0], len(numbers))
        self._clock = Clock(job, tracer, self._work)
        self._clock.hurries = bool(plans and is_new)
        self._in_hand = 0

    def _plan(self, job: Job) -> TimePlan:
        work = partial(work_of_audit, budgets=len(job.threats))
        return measured_plan(job, self._tracer, work, job.seconds_left - REPORTING)

    def attack_and_conclude(self, progress: Progress) -> None:
        job, store, ledger = self._job, self._store, self._tracer.ledger
        searching, concluding = self._attacks[0].work(), SideBudgets(self._attacks[0]).cost()
        for place, (attack, shards) in enumerate(zip(self._attacks, self._shards, strict=True)):
            self._in_hand, attack.on_pace = place, self._clock.on_pace
            begun = place * (searching + concluding) / self._work
            smaller = self._shards[place - 1] if place else None
            with ledger.until(self._clock.deadline):
                part = part_of(progress, begun, searching / self._work)
                attack_remaining(job, attack, shards, smaller, self._prover, self._clock, part)
            if self._earlier and job.workers.leads:
                adopt_worse(
                    job, attack, shards, self._earlier.changes(job, attack.problem.threat.eps)
                )
            if job.workers.leads and not store.has(shards.result):
                part = part_of(progress, begun + searching / self._work, concluding / self._work)
                with ledger.reporting(part, concluding):
                    result = conclude(job, attack, shards, smaller)
                write_open_inputs(job, attack, shards)
                files.write_result(store.output(shards.result), result)
            self._clock.skip(concluding)

    def summary(self, stop: BaseException | None, progress: Progress) -> Summary:
        """Write the tables, and sum up. After a `stop`, that is of the best so far."""
        job, store = self._job, self._store
        wanted = self._clock.seconds_wanted if stop else None
        results = self._results(self._after(stop) if stop else "")
        if not results:
            store.remove(contents.PLAN_FILE)  # so that more time gets a plan of its own
            too_short = AlmaError("The time ran out before one input was attacked. Give more.")
            raise stop if isinstance(stop, KeyboardInterrupt) else too_short
        write_listing(job, store)
        if job.samples.table:
            write_attacked_tables(job, store)
        share = SideBudgets(self._attacks[0]).cost_of_summary() / self._work
        part = silent if stop else part_of(progress, 1 - share, share)
        summary = summarise(job, self._tracer, store, results, stop is not None, part)
        return replace(summary, seconds_wanted=wanted)

    def _after(self, stop: BaseException) -> str:
        """Store the best so far, and say what is left."""
        wanted = in_words(self._clock.seconds_wanted)
        store_best_so_far(self._job, self._attacks[self._in_hand], self._shards[self._in_hand])
        cause = "The time ran out" if isinstance(stop, OutOfTime) else "The run was interrupted"
        return f"{cause} before it was finished. It wants up to about {wanted} more."

    def _results(self, cut_short: str) -> list[BudgetResult]:
        """Return those that there are, in the order of the user's eps."""
        results = {}
        for attack, finished in zip(self._attacks, self._shards, strict=True):
            shards = replace(finished, with_unfinished=True)
            if self._store.has(shards.result):
                path = self._store.folder / shards.result
                results[shards.number] = files.read_result(path, BudgetResult)
            elif any(shards):
                results[shards.number] = conclude_unfinished(self._job, attack, shards, cut_short)
        return [results[number] for number in sorted(results)]

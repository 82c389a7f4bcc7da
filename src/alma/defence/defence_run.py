"""Train a defence, in memory or into a folder, and test it against a fresh attack."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from alma.auditing.audit_run import finish
from alma.auditing.job import Job
from alma.auditing.timing import stored_plan
from alma.defence.before_after import estimate, evaluate, only
from alma.defence.defence_summary import DefenceSummary, Headline
from alma.defence.defended import Defended, is_defence_folder, restore
from alma.defence.incidents.incident_maker import IncidentDefenceMaker
from alma.defence.incidents.labelled_log import with_normal
from alma.defence.making import DefenceMaker
from alma.defence.plan import Plan
from alma.defence.time_sharing import plan_in_time
from alma.defence.weights import require_storable
from alma.errors import AlmaError
from alma.model import Autoencoder
from alma.model.fingerprints import weights_digest
from alma.model.served import require_trainable
from alma.problem.problem import Problem
from alma.progress import Progress, part_of, silent
from alma.search.settings import Settings
from alma.search.time_plan import TimePlan
from alma.tensor_files import read_tensors, write_tensors

_OLD, _STATE = "progress/00-old.safetensors", "progress/00-training.safetensors"


def defend_in_memory(
    job: Job, plan: Plan, given: Tensor | None, progress: Progress
) -> tuple[Defended, Headline]:
    fitting = _fitting(job, plan)
    if job.settings.time:
        job, fitting = _following(job, fitting, plan_in_time(job, fitting, with_report=False))
    if plan.method == "paper" and given is None:
        given = _universal_perturbation(job, fitting, silent)
    defended = fitting.fit(given, progress=part_of(progress, 0, 0.97))
    headline = estimate(job, fitting, defended)
    progress(1)
    return defended, headline


def run_defence(
    job: Job, plan: Plan, given: Tensor | None, folder: Path, overwrite: bool, progress: Progress
) -> tuple[Defended, DefenceSummary | None]:
    """Do this worker's part. The first worker also writes the report, and gets the summary."""
    fitting, workers = _fitting(job, plan), job.workers
    more = {"perturbation": weights_digest({"given": given})}
    if job.samples.windows and job.normal:
        more["normal data"] = job.normal.digest()
    if plan.tunes:
        require_storable(job.model)
    with ExitStack() as held:
        with job.traced() as tracer:
            claim = job.claimed(tracer, folder, "defend", overwrite, plan, **more)
            store = held.enter_context(claim)
        if job.settings.time:
            timed = stored_plan(job, store, partial(plan_in_time, job, fitting, with_report=True))
            job, fitting = _following(job, fitting, timed)
        if job.can_be_universal and workers.from_leader(lambda: not store.has(_OLD)):
            if given is None:
                given = _universal_perturbation(job, fitting, part_of(progress, 0, 0.05))
            workers.from_leader(lambda: write_tensors(store.output(_OLD), {"perturbation": given}))
        old = read_tensors(folder / _OLD)["perturbation"] if job.can_be_universal else None
        if workers.from_leader(lambda: not is_defence_folder(folder)):
            state = store.output(_STATE) if workers.leads else folder / _STATE
            trained = fitting.fit(old, state, part_of(progress, 0.05, 0.55))
            workers.from_leader(lambda: trained.write(store))
        # What is tested is what was stored, so a fault in the storing cannot hide.
        defended = restore(folder, lambda _: job.model)
        workers.from_leader(lambda: store.remove(_STATE))
        summary = evaluate(job, fitting, defended, old, store, part_of(progress, 0.6, 0.4))
        if summary is not None:
            finish(job, store, summary)
        workers.wait()
    progress(1)
    return defended, summary


def _following(job: Job, fitting: DefenceMaker, timed: TimePlan) -> tuple[Job, DefenceMaker]:
    if job.workers.leads:
        job.reporter.announce(
            f"To fit the time, the defence is trained for {timed.training_steps:,} steps."
        )
    return replace(job, plan=timed), fitting.of_length(timed.training_steps)


def _fitting(job: Job, plan: Plan) -> DefenceMaker:
    @contextmanager
    def posed(model: Autoencoder) -> Iterator[Problem]:
        own = replace(job, model=model, samples=job.samples.for_model)
        with own.traced() as tracer:
            yield own.attack(tracer).problem

    require_trainable(job.model.module)
    if plan.method == "paper" and not job.can_be_universal:
        raise AlmaError(
            "The paper's method trains on one change for all inputs, which incidents, categories "
            "and constraints do not allow. Give --method fresh or tune."
        )
    windows, how = job.samples.windows, (posed, plan, job.workers)
    if windows is None:
        fitting = DefenceMaker(job.model, job.samples, *how)
    else:
        given = job.model, with_normal(windows, job.normal), *how
        fitting = IncidentDefenceMaker(*given, incidents=job.samples, normal=job.normal)
    fitting.check()
    return fitting


def _universal_perturbation(job: Job, fitting: DefenceMaker, progress: Progress) -> Tensor:
    """Fit the default universal attack to the undefended model."""
    plan = fitting.plan
    settings = Settings(universal=True, seed=plan.seed, steps=min(max(plan.length // 5, 10), 400))
    shared = replace(only(job, fitting.split.training), settings=settings, plan=None)
    with shared.traced() as tracer:
        return shared.attack(tracer).fit_shared(job.workers, progress).delta.cpu()

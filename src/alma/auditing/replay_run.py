"""Score one run's stored changes on another model. Nothing is searched, and nothing is checked."""

from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from alma.auditing import baseline
from alma.auditing.audit_run import Audit, finish
from alma.auditing.conclusion import conclude_replay
from alma.auditing.job import Job
from alma.auditing.listing import write_attacked_tables, write_listing
from alma.auditing.per_eps import store_batch
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summarising import summarise
from alma.errors import AlmaError
from alma.model import Tracer
from alma.progress import Progress, part_of, silent
from alma.search.record import Record
from alma.search.settings import Settings

METHOD = "replay"
REPLAY_OF = "replayed changes"
_OF_THE_SEARCH = {
    *(field.name for field in fields(Settings) if field.name != "universal"),
    *("prove", "splits", "tighten", "plan", "sample", REPLAY_OF),
}
"""The entries of a run's identity that play no part in a replay."""


def run_replay(
    job: Job, earlier: baseline.Finished, folder: Path | None, overwrite: bool, progress: Progress
) -> Audit:
    job = baseline.on_its_incidents(job, earlier)
    _require_the_same_question(job, earlier, folder)
    scratch = None
    if folder is None:
        scratch = TemporaryDirectory(prefix="alma-")
        folder = Path(scratch.name)
    origin = {REPLAY_OF: earlier.digest()}
    with job.traced() as tracer, job.claimed(tracer, folder, "audit", overwrite, **origin) as store:
        results, share = [], 1 / len(job.budgets)
        for number in range(len(job.budgets)):
            _replay(job, tracer, store, earlier, number, part_of(progress, number * share, share))
            results.append(conclude_replay(job, job.attack(tracer, number), Shards(store, number)))
        write_listing(job, store)
        if job.samples.table:
            write_attacked_tables(job, store)
        summary = summarise(job, tracer, store, results, False, silent, with_kappa=False)
        beside = baseline.beside(job, store, earlier)
        finish(job, store, replace(summary, trusted=False, is_replay=True, baseline=beside))
    return Audit(folder, scratch, job)


def _require_the_same_question(job: Job, earlier: baseline.Finished, out: Path | None) -> None:
    folder = earlier.store.folder
    if out is not None and folder.resolve() == out.resolve():
        raise AlmaError(f"{folder} is the run to replay. Choose another --out.")
    theirs, ours = (
        {name: value for name, value in identity.items() if name not in _OF_THE_SEARCH}
        for identity in (earlier.identity, job.question())
    )
    if found := baseline.difference(theirs, ours):
        raise AlmaError(f"The changes in {folder} cannot be replayed here: {found}.")


def _replay(
    job: Job,
    tracer: Tracer,
    store: RunStore,
    earlier: baseline.Finished,
    number: int,
    progress: Progress,
) -> None:
    attack, shards = job.attack(tracer, number), Shards(store, number)
    theirs = earlier.shards(job.budgets[number])
    indices, done = earlier.scores(job.budgets[number]).index.tolist(), 0
    for shard in list(shards):  # batches of another size would otherwise stand beside these
        store.remove(shard.name)
    if job.settings.universal:
        shards.write_shared(theirs.perturbations([]), attack.fitted, METHOD, Record())
    for outcome in attack.replay(indices, theirs.finder()):
        store_batch(job, attack, shards, replace(outcome, methods=[METHOD] * len(outcome.indices)))
        done += len(outcome.indices)
        progress(done / len(indices))

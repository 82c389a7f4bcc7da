"""The part of an audit that belongs to one eps: attack the inputs, and store each batch once."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from alma.auditing import png_export
from alma.auditing.job import Job
from alma.auditing.store.shards import Shards, read_scores
from alma.auditing.timing import Clock
from alma.data.image import similarity
from alma.model.fingerprints import rounding_of
from alma.problem.scores import Scores
from alma.progress import Progress, part_of
from alma.proofs.proof_run import settled
from alma.proofs.prover import Prover
from alma.search.attack import Attack, Find
from alma.search.batch import Batch
from alma.search.outcome import Outcome, scores_of
from alma.search.searcher import Found, Known
from alma.tensor_files import read_metadata

SCORES_DIFFER = "its stored attacks now score differently"


def still_holds(job: Job, attack: Attack, shards: Shards) -> bool:
    """Score the stored perturbations again, and drop the batches that have lost a file."""
    universal, store = job.settings.universal, shards.store
    for shard in shards:
        name, stored = shard
        indices = stored.index.tolist()
        pictures = (
            [] if stored.png_damage is None else png_export.names(job, shards.number, indices)
        )
        if universal != store.has(shards.universal) or not all(map(store.has, pictures)):
            job.reporter.warn(
                f"A batch in {store.folder} has lost a file, and is attacked again: {name}."
            )
            store.remove(name)
        elif can_repeat(attack, store.folder / name):
            again = attack.as_one(indices).replay(indices, shards.holding(indices, [shard]))
            if not _scores_agree(job, stored, scores_of(again).cpu()):
                return False
    return True


def _scores_agree(job: Job, stored: Scores, now: Scores) -> bool:
    pairs = [(stored.score, now.score), (stored.damage, now.damage)]
    if threshold := job.goal.threshold:  # so that no outlier hides a change in the rest
        sizes = stored.score.abs().clamp(min=abs(threshold))
        pairs.append((stored.score / sizes, now.score / sizes))
    return all(agree(*pair, rounding_of(job.model)) for pair in pairs)


def can_repeat(attack: Attack, stored: Path) -> bool:
    """Whether a file's figures can be made again. A seed draws other numbers on each device."""
    tracer, here = attack.problem.tracer, attack.device.type
    moved = tracer.random and read_metadata(stored).get("device", here) != here
    return tracer.repeatable and not moved


def agree(stored: Tensor, now: Tensor, rounding: float) -> bool:
    before, after = (side.cpu().double().nan_to_num(-1, -1, -1) for side in (stored, now))
    return bool((before - after).norm() <= rounding * before.norm() + 1e-6)


def attack_remaining(
    job: Job,
    attack: Attack,
    shards: Shards,
    smaller: Shards | None,
    prover: Prover | None,
    clock: Clock,
    progress: Progress,
) -> None:
    """Attack this worker's share of the images that have no result yet."""
    # A method that the user chose gets no start from a smaller eps, so that its result is its own.
    if not attack.settings.is_default_method:
        smaller = None
    if job.settings.universal:
        share = attack.work(0) / attack.work()
        _restore_or_fit(job, attack, shards, smaller, part_of(progress, 0, share))
        progress = part_of(progress, share, 1 - share)
        clock.skip(attack.work(0) / job.workers.count)
    done = set(job.workers.from_leader(shards.indices))
    left = [index for index in attack.scored if index not in done]
    if left and job.workers.leads:
        shards.store.remove(shards.result)
    size = max(1, min(attack.batches.size, math.ceil(len(left) / job.workers.count)))
    batches = job.workers.share([left[first : first + size] for first in range(0, len(left), size)])
    before, each = len(done) / len(attack.scored), attack.work(1) - attack.work(0)
    own = [index for batch in batches for index in batch]
    clock.skip(len(done) * each / job.workers.count)
    run = partial(settled, prover, attack) if prover else attack.run
    find = _with_what_is_known(attack, shards, smaller if own else None, clock)
    for outcome in run(own, part_of(progress, before, 1 - before), find):
        store_batch(job, attack, shards, outcome)
        clock.skip(len(outcome.indices) * each)
    job.workers.wait()
    if job.workers.leads:
        shards.store.remove(shards.unfinished)


def store_best_so_far(job: Job, attack: Attack, shards: Shards) -> None:
    """Keep what the batch in hand has found, for the report and for carrying on."""
    outcome = attack.cut_short()
    if outcome and not _is_outdone(job, outcome, shards):
        scores, change = _with_ssim(job, outcome), outcome.examples.change
        shards.write(scores, change, outcome.methods, outcome.record, shards.unfinished)


def _is_outdone(job: Job, outcome: Outcome, shards: Shards) -> bool:
    """Whether a search of the same batch had got further when it was stopped."""
    if not shards.store.has(shards.unfinished):
        return False
    stored = read_scores(shards.store.folder / shards.unfinished)
    if stored.index.tolist() != list(outcome.indices):
        return False
    return bool(job.goal.gain(stored.score, outcome.scores.score.cpu()).mean() > 0)


def _with_what_is_known(
    attack: Attack, shards: Shards, smaller: Shards | None, clock: Clock
) -> Find:
    """Return a search that also starts from the result at a smaller eps, and from the best points
    of an interrupted run."""
    of_smaller = smaller.finder() if smaller else None
    earlier, spent = shards.best_so_far() if attack.settings.is_default_method else ({}, 0)

    def find(batch: Batch, rows: Sequence[int]) -> Found:
        steps = clock.steps_for_next_batch(attack.settings.budget)
        known = Known(of_smaller(rows).to(attack.device) if of_smaller else None)
        if all(row in earlier for row in rows):
            known = Known(known.smaller, torch.stack([earlier[r] for r in rows]).to(attack.device))
            # A resumed search keeps at least half of its steps: it must explore the switches again,
            # and the `converged` check reads its last climb.
            steps = max(steps - spent, math.ceil(steps / 2))
        return attack.search.run(batch, known, steps)

    return find


def store_batch(job: Job, attack: Attack, shards: Shards, outcome: Outcome) -> None:
    scores = _with_ssim(job, outcome)
    if job.export_png and png_export.can_hold(attack.problem.threat.eps):
        with attack.ledger.until(math.inf):  # the batch is found, and is worth finishing
            scores = replace(scores, png_damage=png_export.export(job, attack, outcome, shards))
    change = None if job.settings.universal else outcome.examples.change
    shards.write(scores, change, outcome.methods, outcome.record)


def _restore_or_fit(
    job: Job, attack: Attack, shards: Shards, smaller: Shards | None, progress: Progress
) -> None:
    if job.workers.from_leader(lambda: shards.store.has(shards.universal)):
        attack.shared = Found(shards.perturbations([]), [shards.shared_method()])
        return
    known = Known(smaller.perturbations([]).to(attack.device) if smaller else None)
    found = attack.fit_shared(job.workers, progress, known)
    if job.workers.leads:
        shards.write_shared(found.delta, attack.fitted, found.methods[0], found.record)


def _with_ssim(job: Job, outcome: Outcome) -> Scores:
    def ssim(first: Tensor, second: Tensor, scales: bool = False) -> Tensor | None:
        found = (similarity.ms_ssim if scales else similarity.ssim)(first, second)
        if found is None and job.samples.mixed:  # where only some may be too small for it
            return torch.full((len(first),), math.nan)
        return found

    scores, seen = outcome.scores, outcome.examples
    if not (job.samples.are_pictures and job.has_psnr):
        return scores
    scores = replace(scores, ssim=ssim(seen.original_output, seen.attacked_output))
    if not job.goal.is_quality:
        return scores
    return replace(
        scores,
        ssim_to_original=ssim(seen.original, seen.attacked_output),
        clean_ssim=ssim(seen.original, seen.original_output),
        ms_ssim=ssim(seen.original, seen.attacked_output, scales=True),
        clean_ms_ssim=ssim(seen.original, seen.original_output, scales=True),
    )

"""The part of an audit that belongs to one eps: attack, store, check, sum up."""

import math
from collections import Counter
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.analysis.checks import Examination, examine, point_at
from alma.analysis.columns import column_axis, column_uses
from alma.analysis.proofs.prover import Prover
from alma.goals import Quality
from alma.problem import Outcome
from alma.progress import Progress, part_of, silent
from alma.results import BudgetResult, quality
from alma.rows import evenly_spaced, row_norm
from alma.runs import png
from alma.runs.blaming import blamed
from alma.runs.job import Job
from alma.runs.keeping import Keeper
from alma.runs.listing import squared_errors
from alma.runs.proof import counted_proofs, settled, with_stored_proofs
from alma.search.attack import Attack, joined
from alma.search.search import Found
from alma.store import files
from alma.store.shards import Shards

_MOST_EXAMINED = 512
"""How many attacks show which columns are used."""


def checked_count(job: Job) -> int:
    """Return how many images the rival searches run on: 16, or fewer if they are large.

    A count of successes needs more rows than a mean does, and a table's rows are cheap.
    """
    rows = 2**12 // job.samples.values_each if job.goal.threshold is not None else 0
    return min(max(2**18 // job.samples.values_each, 2), max(16, rows), len(job.samples))


def still_holds(job: Job, attack: Attack, shards: Shards) -> bool:
    """Score the stored perturbations again, and drop the batches that have lost a file."""
    universal, store = job.settings.universal, shards.store
    for name, stored in shards:
        indices = stored["index"].tolist()
        pictures = png.names(job, shards.number, indices) if "png_damage" in stored else ()
        if universal != store.has(shards.universal) or not all(map(store.has, pictures)):
            store.remove(name)
        elif attack.problem.tracer.repeatable:
            again = attack.replay(indices, shards.holding(indices, [(name, stored)]))
            now = joined(outcome.scores for outcome in again)
            pairs = [(stored[key], now[key].cpu()) for key in ("score", "damage")]
            if threshold := job.goal.threshold:  # so that no outlier hides a change in the rest
                sizes = stored["score"].abs().clamp(min=abs(threshold))
                pairs.append((pairs[0][0] / sizes, pairs[0][1] / sizes))
            if not all(agree(*pair) for pair in pairs):
                return False
    return True


def agree(stored: Tensor, now: Tensor) -> bool:
    """Whether two batches differ by no more than the rounding of another device."""
    before, after = (side.cpu().double().nan_to_num(-1, -1, -1) for side in (stored, now))
    return bool((before - after).norm() <= 1e-3 * before.norm() + 1e-6)


def attack_remaining(
    job: Job, attack: Attack, shards: Shards, prover: Prover | None, progress: Progress
) -> None:
    """Attack this worker's share of the images that have no result yet."""
    if job.settings.universal:
        _restore_or_fit(job, attack, shards, part_of(progress, 0, 0.8))
        progress = part_of(progress, 0.8, 0.2)
    done = set(job.workers.from_leader(lambda: shards.scores()[0]["index"].tolist()))
    left = [index for index in attack.scored if index not in done]
    if left and job.workers.leads:
        shards.store.remove(shards.result)
    size = max(1, min(attack.batches.size, math.ceil(len(left) / job.workers.count)))
    batches = job.workers.share([left[first : first + size] for first in range(0, len(left), size)])
    before = len(done) / len(attack.scored)
    own = [index for batch in batches for index in batch]
    run = partial(settled, prover, attack) if prover else attack.run
    for outcome in run(own, part_of(progress, before, 1 - before)):
        _store(job, attack, shards, outcome)
    job.workers.wait()


def _store(job: Job, attack: Attack, shards: Shards, outcome: Outcome) -> None:
    tensors = _measured(job, outcome)
    if job.export_png and png.can_hold(attack.problem.threat.eps):
        tensors["png_damage"] = png.export(job, attack, outcome, shards)
    shards.write(tensors, outcome.methods, outcome.further_steps)


def _restore_or_fit(job: Job, attack: Attack, shards: Shards, progress: Progress) -> None:
    if job.workers.from_leader(lambda: shards.store.has(shards.universal)):
        method = files.read_metadata(shards.store.folder / shards.universal)["method"]
        attack.shared = Found(shards.perturbations([]), [method])
        return
    found = attack.fit_shared(job.workers, progress)
    if job.workers.leads:
        tensors = {"perturbation": found.delta, "fitted_to": torch.tensor(attack.fitted)}
        path = shards.store.output(shards.universal)
        files.write_tensors(path, tensors, {"method": found.methods[0]})


def _measured(job: Job, outcome: Outcome) -> dict[str, Tensor]:
    clean, attacked, clean_output, output = outcome.tensors.values()
    length = row_norm(attacked - clean)
    tensors = {name: v for name, v in outcome.scores.items() if name != "clean_damage"} | {
        "index": torch.tensor(outcome.indices),
        "amplification": torch.where(length > 0, outcome.scores["damage"] / length, 0),
        "input_error": row_norm(attacked - output),
        "error_to_original": row_norm(clean - output),
        "clean_error": row_norm(clean - clean_output),
    }
    if not job.settings.universal:
        tensors["perturbation"] = attacked - clean
    pairs = {"ssim": (clean_output, output)} if job.samples.are_pictures else {}
    if pairs and isinstance(job.goal, Quality):
        pairs |= {"ssim_to_original": (clean, output), "clean_ssim": (clean, clean_output)}
    for name, pair in pairs.items():
        similarity = quality.ssim(*pair)
        if similarity is not None or job.samples.mixed:  # where only some may be too small for it
            tensors[name] = length * math.nan if similarity is None else similarity
    return tensors


def _examined(
    job: Job,
    attack: Attack,
    shards: Shards,
    smaller: Shards | None,
    sample: list[int],
    progress: Progress,
) -> Examination:
    """Run the checks. The default attack keeps whatever they, or a smaller eps, have found."""

    def examination(progress: Progress, turn: int) -> Examination:
        below = smaller.scores()[0] if smaller else None
        return examine(attack, *shards.scores(), sample, shards.holding, below, progress, turn)

    def store_again(outcome: Outcome) -> None:
        proved = with_stored_proofs(attack, shards, outcome) if job.proving.prove else outcome
        _store(job, attack, shards, proved)

    if not job.settings.is_default_method:
        return examination(progress, 0)
    keeper = Keeper(attack, shards, store_again)
    if smaller:
        keeper.from_smaller(smaller)
    last = first = examination(progress, 0)
    for rival in first.rivals:
        keeper.from_rival(rival)
    # What beat the attack on the checked inputs is owed to the others too, and to a new check.
    # Not so more steps: that check is there to say that the effort is too low.
    winners = [rival for rival in first.rivals if rival.won and rival.check != "converged"]
    others = sorted(set(attack.scored) - set(sample))
    for rival in winners if others and not job.settings.universal else ():
        keeper.from_rival(rival, rival.run(others))
    if winners:
        last = examination(silent, 1)
        for rival in last.rivals:
            keeper.from_rival(rival)
    if not last.ladder:
        return last
    short = {c.name: c for c in first.checks if c.name == "converged" and not c.passed}
    now = joined(outcome.scores for outcome in attack.replay(sample, shards.holding(sample)))
    ladder = (*last.ladder[:-1], point_at(attack.problem.threat.eps, now))
    return replace(last, checks=tuple(short.get(c.name, c) for c in last.checks), ladder=ladder)


def conclude(
    job: Job, attack: Attack, shards: Shards, smaller: Shards | None, progress: Progress
) -> BudgetResult:
    scores, _ = shards.scores()
    already = None if job.goal.threshold is None else job.goal.met(scores["clean_score"])
    sample = _some(
        scores["index"] if already is None else scores["index"][~already], checked_count(job)
    )
    examination = _examined(job, attack, shards, smaller, sample, progress)
    scores, methods = shards.scores()
    succeeded = job.goal.succeeded(scores["score"], scores["clean_score"])
    used = _some(
        scores["index"] if succeeded is None else scores["index"][succeeded], _MOST_EXAMINED
    )
    further = shards.further_steps()
    listed = used and column_axis(attack) is not None
    damage, means = scores["damage"], dict[str, Any](mean_ssim=None, mean_png_damage=None)
    kept = {field.name for field in fields(BudgetResult)}
    means |= {f"mean_{k}": float(v.mean()) for k, v in scores.items() if f"mean_{k}" in kept}

    def psnr(name: str) -> float | None:
        error = float(squared_errors(job, scores, name).mean())
        return quality.psnr(error) if job.samples.bounded else None

    return BudgetResult(
        eps=attack.problem.threat.eps,
        images=len(damage),
        std_damage=float(damage.std(correction=0)),
        median_damage=float(np.median(damage.numpy())),
        max_damage=float(damage.max()),
        psnr=psnr("damage"),
        attacked_psnr=psnr("error_to_original"),
        non_finite=int((~(damage + scores["score"]).isfinite()).sum()),
        methods=dict(Counter(methods).most_common()),
        blockers=attack.blockers,
        checks=examination.checks,
        checked_images=len(sample),
        ladder=examination.ladder,
        goal=job.goal.name,
        steps=attack.search.budget + further,
        further_steps=further,
        succeeded=None if succeeded is None else int(succeeded.sum()),
        already=None if already is None else int(already.sum()),
        columns=column_uses(attack, used, shards.perturbations(used)) if listed else (),
        **means,
        **_crossings(job, scores),
        **counted_proofs(job, scores),
        **blamed(attack, scores, shards.perturbations),
    )


def _crossings(job: Job, scores: dict[str, Tensor]) -> dict[str, Any]:
    by_noise = job.goal.succeeded(scores["noise_score"], scores["clean_score"])
    found: dict[str, Any] = {"by_noise": None if by_noise is None else int(by_noise.sum())}
    if "radius" in scores and len(radii := scores["radius"][scores["radius"].isfinite()]):
        found |= {"least_radius": float(radii.min()), "median_radius": float(radii.median())}
    return found


def _some(indices: Tensor, most: int) -> list[int]:
    return indices[evenly_spaced(len(indices), most)].tolist()

"""Check the stored attacks at one eps, and sum them up."""

import math
from collections import Counter
from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

from alma.auditing.job import Job
from alma.auditing.listing import squared_errors
from alma.auditing.side_budgets import SideBudgets
from alma.auditing.store.shards import Shards
from alma.auditing.summary import BudgetResult
from alma.blame.blame_run import blamed
from alma.blame.column_blame import column_uses
from alma.data.image import similarity
from alma.proofs.proof_run import counted_proofs
from alma.rows import evenly_spaced
from alma.search.attack import Attack
from alma.search.check_results import Check, Point
from alma.search.checks import checks_of, of_inputs, point_at
from alma.search.fidelity import column_axis
from alma.search.rivals import Rivals, run_rivals

_MOST_EXAMINED = 512
"""How many attacks show which columns are used."""


def conclude(
    job: Job, attack: Attack, shards: Shards, smaller: Shards | None, cut_short: str = ""
) -> BudgetResult:
    """A run that was `cut_short` gets that sentence as a failed check, and no more passes."""
    (scores, methods), record = shards.scores(), shards.record()
    succeeded = job.goal.succeeded(scores["score"], scores["clean_score"])
    already = None if succeeded is None else job.goal.met(scores["clean_score"])
    rivals, more = None, dict[str, Any](blame_note="The run is unfinished, so no layer is named.")
    if cut_short:
        checks: tuple[Check, ...] = (Check("converged", False, cut_short),)
    else:
        candidates = scores["index"] if already is None else scores["index"][~already]
        rivals = _rivals(attack, shards, scores, candidates, smaller is None)
        below = smaller.scores()[0] if smaller else None
        checks = checks_of(attack, scores, methods, record, rivals, below)
        budgets = SideBudgets(attack)
        more = blamed(attack, scores, shards.perturbations, budgets.blamed, budgets.blamed_side)
        used = scores["index"] if succeeded is None else scores["index"][succeeded]
        if len(used) and column_axis(attack) is not None:
            examined = _some(used, _MOST_EXAMINED)
            more["columns"] = column_uses(attack, examined, shards.perturbations(examined))
    damage, means = scores["damage"], dict[str, Any](mean_ssim=None, mean_png_damage=None)
    kept = {field.name for field in fields(BudgetResult)}
    means |= {f"mean_{k}": float(v.mean()) for k, v in scores.items() if f"mean_{k}" in kept}

    def psnr(name: str) -> float | None:
        error = float(squared_errors(job, scores, name).mean())
        return similarity.psnr(error) if job.samples.bounded else None

    return BudgetResult(
        eps=attack.problem.threat.eps,
        images=len(damage),
        std_damage=float(damage.std(correction=0)),
        std_score=float(scores["score"].std(correction=0)),
        median_damage=float(np.median(damage.numpy())),
        max_damage=float(damage.max()),
        psnr=psnr("damage"),
        attacked_psnr=psnr("error_to_original"),
        non_finite=int((~(damage + scores["score"]).isfinite()).sum()),
        methods=dict(Counter(methods).most_common()),
        blockers=attack.blockers(record) if attack.is_prepared or not cut_short else (),
        checks=checks,
        checked_images=len(rivals.sample) if rivals else 0,
        ladder=_ladder(attack, scores, rivals),
        goal=job.goal.name,
        steps=record.steps or attack.settings.budget,
        succeeded=None if succeeded is None else int(succeeded.sum()),
        already=None if already is None else int(already.sum()),
        **means,
        **_crossings(job, scores),
        **counted_proofs(job.goal, scores),
        **more,
    )


def _rivals(
    attack: Attack, shards: Shards, scores: dict[str, Tensor], candidates: Tensor, smallest: bool
) -> Rivals | None:
    """Run the rivals on some of the `candidates`. Only the `smallest` eps needs a ladder."""
    eps = attack.problem.threat.eps
    with_ladder = smallest and eps < math.inf
    sample = _some(candidates, SideBudgets(attack).checked(with_ladder))
    if not (sample and eps and (scores["damage"] + scores["score"]).isfinite().all()):
        return None
    return run_rivals(attack, sample, shards.holding(sample), with_ladder)


def _ladder(attack: Attack, scores: dict[str, Tensor], rivals: Rivals | None) -> tuple[Point, ...]:
    if rivals is None or not rivals.ladder:
        return ()
    own = {attack.problem.threat.eps: of_inputs(scores, rivals.sample)}
    return tuple(point_at(eps, found) for eps, found in (rivals.ladder | own).items())


def _crossings(job: Job, scores: dict[str, Tensor]) -> dict[str, Any]:
    by_noise = job.goal.succeeded(scores["noise_score"], scores["clean_score"])
    found: dict[str, Any] = {"by_noise": None if by_noise is None else int(by_noise.sum())}
    won = job.goal.succeeded(scores["score"], scores["clean_score"])
    if "win_rate" in scores and won is not None and won.any():
        found["win_rate"] = float(scores["win_rate"][won].mean())
    if "radius" in scores and len(radii := scores["radius"][scores["radius"].isfinite()]):
        found |= {"least_radius": float(radii.min()), "median_radius": float(radii.median())}
    return found


def _some(indices: Tensor, most: int) -> list[int]:
    return indices[evenly_spaced(len(indices), most)].tolist()

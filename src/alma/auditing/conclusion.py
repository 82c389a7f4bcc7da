"""Check the stored attacks at one eps, and sum them up."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
from torch import Tensor

from alma.auditing.incident_results import incident_results
from alma.auditing.job import Job
from alma.auditing.listing import squared_errors
from alma.auditing.second_model_results import answer_changes, without_model
from alma.auditing.side_budgets import SideBudgets
from alma.auditing.store.shards import Shards
from alma.auditing.summary import BudgetResult
from alma.blame.blame_run import blamed
from alma.blame.column_blame import column_uses, swap_uses
from alma.data.image.similarity import psnr
from alma.problem.goals.goal import Goal
from alma.problem.scores import Scores
from alma.proofs.proof_run import counted_proofs
from alma.rows import evenly_spaced
from alma.search.attack import Attack
from alma.search.check_results import Check, Point
from alma.search.checks import checks_of, point_at
from alma.search.fidelity import column_axis
from alma.search.rivals import Rivals, run_rivals

_MOST_EXAMINED = 512
"""How many attacks show which columns are used."""
_MOST_WINDOWS = 2**14
"""The most in all of those, where they are incidents."""


def conclude(job: Job, attack: Attack, shards: Shards, smaller: Shards | None) -> BudgetResult:
    scores, record = shards.scores(), shards.record()
    rivals = _rivals(attack, shards, scores, with_ladder=smaller is None)
    below = smaller.scores() if smaller else None
    checks = checks_of(attack, scores, shards.methods(), record, rivals, below, job.search_harder)
    budgets = SideBudgets(attack)
    blame, note = blamed(attack, scores, shards.perturbations, budgets.blamed, budgets.blamed_side)
    result = replace(
        _figures(job, attack, shards, scores),
        blockers=attack.blockers(record),
        checks=checks,
        checked_images=len(rivals.sample) if rivals else 0,
        ladder=_ladder(attack, scores, rivals),
        blame=blame,
        blame_note=note,
        without_model=without_model(job, attack, scores),
    )
    won = job.goal.succeeded(scores.score, scores.clean_score)
    used = scores.index if won is None else scores.index[won]
    if not len(used) or column_axis(attack) is None:
        return result
    examined = _some(used, max(min(_MOST_EXAMINED, int(_MOST_WINDOWS / attack.mean_size)), 4))
    attacks = attack, examined, shards.holding(examined)
    return replace(result, columns=column_uses(*attacks), swaps=swap_uses(*attacks))


def conclude_unfinished(job: Job, attack: Attack, shards: Shards, why: str) -> BudgetResult:
    """Sum up with no more passes. `why` becomes a failed check."""
    return replace(
        _figures(job, attack, shards, shards.scores()),
        blockers=attack.blockers(shards.record()) if attack.is_prepared else (),
        checks=(Check("converged", False, why),),
        blame_note="The run is unfinished, so no layer is named.",
    )


def conclude_replay(job: Job, attack: Attack, shards: Shards) -> BudgetResult:
    result = _figures(job, attack, shards, shards.scores())
    note = "A replay follows no layers. An audit of this model does."
    return replace(result, steps=None, queries=None, query_budget=None, blame_note=note)


def _figures(job: Job, attack: Attack, shards: Shards, scores: Scores) -> BudgetResult:
    def decibels(lengths: Tensor) -> float | None:
        error = float(squared_errors(job, scores.index, lengths).mean())
        return psnr(error) if job.has_psnr else None

    result = BudgetResult(
        eps=attack.problem.threat.eps,
        images=len(scores),
        goal=job.goal.name,
        steps=shards.record().steps or attack.settings.budget,
        methods=dict(Counter(shards.methods()).most_common()),
        non_finite=int((~(scores.damage + scores.score).isfinite()).sum()),
        mean_score=float(scores.score.mean()),
        std_score=float(scores.score.std(correction=0)),
        mean_clean_score=float(scores.clean_score.mean()),
        mean_noise_score=float(scores.noise_score.mean()),
        mean_damage=float(scores.damage.mean()),
        std_damage=float(scores.damage.std(correction=0)),
        median_damage=float(np.median(scores.damage.numpy())),
        max_damage=float(scores.damage.max()),
        mean_noise_damage=float(scores.noise_damage.mean()),
        mean_amplification=float(scores.amplification.mean()),
        mean_input_error=float(scores.input_error.mean()),
        psnr=decibels(scores.damage),
        attacked_psnr=decibels(scores.error_to_original),
        mean_ssim=_mean(scores.ssim),
        mean_ssim_to_original=_mean(scores.ssim_to_original),
        mean_clean_ssim=_mean(scores.clean_ssim),
        mean_ms_ssim=_mean(scores.ms_ssim),
        mean_clean_ms_ssim=_mean(scores.clean_ms_ssim),
        answers=answer_changes(job.goal, scores),
        mean_png_damage=_mean(scores.png_damage),
    )
    if attack.by_queries:
        queries, most = shards.record().queries, attack.settings.query_budget
        result = replace(result, queries=queries, query_budget=most)
    if job.samples.windows:
        result = replace(result, incidents=incident_results(job, scores))
    return _with_counts(result, job.goal, scores)


def _with_counts(result: BudgetResult, goal: Goal, scores: Scores) -> BudgetResult:
    """Add the figures of a goal that has a threshold."""
    won = goal.succeeded(scores.score, scores.clean_score)
    by_noise = goal.succeeded(scores.noise_score, scores.clean_score)
    if won is None or by_noise is None:
        return result
    proved, shares = counted_proofs(goal, scores)
    result = replace(
        result,
        succeeded=int(won.sum()),
        already=int(goal.met(scores.clean_score).sum()),
        by_noise=int(by_noise.sum()),
        proved=proved,
        shares=shares,
    )
    if won.any() and scores.win_rate is not None:
        result = replace(result, win_rate=_mean(scores.win_rate[won]))
    if won.any() and scores.radius is not None:
        radii = scores.radius[won]
        result = replace(
            result, least_radius=float(radii.min()), median_radius=float(radii.median())
        )
    return result


def _rivals(attack: Attack, shards: Shards, scores: Scores, with_ladder: bool) -> Rivals | None:
    """Run the rivals on some of the inputs that were attacked."""
    eps, goal, candidates = attack.problem.threat.eps, attack.problem.goal, scores.index
    if goal.threshold is not None:
        candidates = candidates[~goal.met(scores.clean_score)]
    with_ladder = with_ladder and eps < math.inf
    sample = _some(candidates, SideBudgets(attack).checked(with_ladder))
    if not (sample and eps and (scores.damage + scores.score).isfinite().all()):
        return None
    return run_rivals(attack, sample, shards.holding(sample), with_ladder)


def _ladder(attack: Attack, scores: Scores, rivals: Rivals | None) -> tuple[Point, ...]:
    if rivals is None or not rivals.ladder:
        return ()
    own = {attack.problem.threat.eps: scores.of_inputs(rivals.sample)}
    return tuple(point_at(eps, found) for eps, found in (rivals.ladder | own).items())


def _mean(values: Tensor | None) -> float | None:
    return None if values is None else float(values.mean())


def _some(indices: Tensor, most: int) -> list[int]:
    return indices[evenly_spaced(len(indices), most)].tolist()

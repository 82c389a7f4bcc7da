"""The part of an audit that belongs to one eps: attack, store, check, sum up."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from alma.analysis.checks import examine
from alma.errors import AlmaError
from alma.progress import Progress, part_of
from alma.results import BudgetResult, quality
from alma.rows import evenly_spaced, row_norm
from alma.runs import png
from alma.runs.job import Job
from alma.search import Attacked, Campaign, Found
from alma.store import files as storage
from alma.store.run_store import Shards


def checked_count(job: Job) -> int:
    """Return how many images the rival searches run on: 16, or fewer if they are large."""
    return min(max(2**18 // job.samples.values_each, 2), 16, len(job.samples))


def attack_remaining(job: Job, campaign: Campaign, shards: Shards, progress: Progress) -> None:
    """Attack this worker's share of the images that have no result yet."""
    if job.settings.universal:
        _restore_or_fit(job, campaign, shards, part_of(progress, 0, 0.8))
        progress = part_of(progress, 0.8, 0.2)
    done = set(job.workers.from_leader(lambda: shards.scores()[0]["index"].tolist()))
    left = [index for index in campaign.scored if index not in done]
    size = max(1, min(campaign.batches.size, math.ceil(len(left) / job.workers.count)))
    batches = job.workers.share([left[first : first + size] for first in range(0, len(left), size)])
    before = len(done) / len(campaign.scored)
    own = [index for batch in batches for index in batch]
    for batch in campaign.attack(own, part_of(progress, before, 1 - before)):
        tensors = _measured(job, batch)
        if job.export_png and png.can_hold(campaign.attacker.threat.eps):
            names = [job.samples.name(index) for index in batch.scorer.indices]
            threat = campaign.attacker.threat
            tensors["png_damage"] = png.export(batch, threat, names, shards.folder, shards.number)
        shards.write(tensors, batch.methods)
    job.workers.wait()


def _restore_or_fit(job: Job, campaign: Campaign, shards: Shards, progress: Progress) -> None:
    if job.workers.from_leader(shards.universal_file.exists):
        method = storage.read_metadata(shards.universal_file)["method"]
        campaign.shared = Found(shards.perturbations([]), [method])
        return
    found = campaign.fit_shared(job.workers, progress)
    if job.workers.leads:
        tensors = {"perturbation": found.delta, "fitted_to": torch.tensor(campaign.fitted)}
        storage.write_tensors(shards.universal_file, tensors, {"method": found.methods[0]})


def _measured(job: Job, batch: Attacked) -> dict[str, Tensor]:
    scorer, change = batch.scorer, batch.adversarial - batch.scorer.clean
    clean_output, output = scorer.reconstruct(scorer.clean), scorer.reconstruct(batch.adversarial)
    length = row_norm(change)
    tensors = {
        "index": torch.tensor(scorer.indices),
        "damage": batch.damage,
        "noise_damage": batch.noise_damage,
        "amplification": torch.where(length > 0, batch.damage / length, 0),
        "input_error": row_norm(batch.adversarial - output),
        "error_to_original": row_norm(scorer.clean - output),
        "clean_error": row_norm(scorer.clean - clean_output),
    }
    if not job.settings.universal:
        tensors["perturbation"] = change
    similarity = quality.ssim(clean_output, output) if job.samples.are_pictures else None
    return tensors if similarity is None else tensors | {"ssim": similarity}


def conclude(
    job: Job, campaign: Campaign, shards: Shards, smaller: BudgetResult | None, progress: Progress
) -> BudgetResult:
    scores, methods = shards.scores()
    scored: Sequence[int] = campaign.scored
    if scores["index"].tolist() != list(scored):
        raise AlmaError(
            f"{shards.folder} does not hold each image's result exactly once, as when two commands "
            "write to it together. Run one of them again with --overwrite."
        )
    sample = [scored[row] for row in evenly_spaced(len(scored), checked_count(job))]
    below = smaller.point if smaller else None
    found = examine(campaign, scores, sample, shards.perturbations(sample), below, progress)
    damage = scores["damage"]

    def mean(name: str) -> float | None:
        return float(scores[name].mean()) if name in scores else None

    squared_error = float(damage.square().mean()) / job.samples.values_each
    return BudgetResult(
        eps=campaign.attacker.threat.eps,
        images=len(damage),
        mean_damage=float(damage.mean()),
        std_damage=float(damage.std(correction=0)),
        median_damage=float(damage.quantile(0.5))
        if len(damage) < 2**24
        else float(damage.median()),
        max_damage=float(damage.max()),
        mean_noise_damage=float(scores["noise_damage"].mean()),
        mean_amplification=float(scores["amplification"].mean()),
        mean_input_error=float(scores["input_error"].mean()),
        psnr=quality.psnr(squared_error) if job.samples.bounded else None,
        mean_ssim=mean("ssim"),
        mean_png_damage=mean("png_damage"),
        non_finite=int((~damage.isfinite()).sum()),
        methods=dict(Counter(methods).most_common()),
        blockers=campaign.attacker.diagnosis.blockers,
        checks=found.checks,
        checked_images=len(sample),
        ladder=found.ladder,
    )

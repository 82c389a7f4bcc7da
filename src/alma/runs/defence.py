"""Train a defence into a folder, then audit the model without it and with it."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from alma.defence import Defended, Plan, Split, fit, is_defence_folder, restore
from alma.defence.fitting import universal_perturbation
from alma.defence.places import choose_places
from alma.model import Tracer, traced
from alma.model.fingerprints import weights_digest
from alma.progress import Progress, part_of
from alma.results import DefenceSummary, Row, quality
from alma.rows import evenly_spaced
from alma.runs.audit import Audit, example, finish, work_on
from alma.runs.job import Job
from alma.runs.statistics import paired_ratio
from alma.search import Batches, Campaign
from alma.store import files as storage
from alma.store import run_store as runs
from alma.store.run_store import Shards

_REPORTED_IMAGES = 32
_SHOWN_CASES = 3


def run_defence(
    job: Job, plan: Plan, given: Tensor | None, folder: Path, overwrite: bool, progress: Progress
) -> Defended:
    split = Split.of(job.samples)
    with traced(job.model, job.samples.probe()) as tracer:
        if plan.places is not None:  # a wrong name is refused before the folder is taken
            choose_places(tracer, job.samples.probe().to(tracer.device), plan.places)
        identity = {f"defence's {name}": value for name, value in asdict(plan).items()}
        identity["perturbation"] = weights_digest({"given": given})
        job.claim(tracer, folder, "defend", overwrite, **identity)
    old_file, state_file = (
        folder / "progress" / f"00-{name}.safetensors" for name in ("old", "training")
    )
    if not old_file.exists():
        if given is None:
            given = universal_perturbation(
                job.model, split.training, plan, part_of(progress, 0, 0.05)
            )
        storage.write_tensors(old_file, {"perturbation": given})
    old = storage.read_tensors(old_file)["perturbation"]
    if is_defence_folder(folder):
        defended = restore(folder, lambda _: job.model)
    else:
        defended = fit(job.model, split, plan, old, state_file, part_of(progress, 0.05, 0.55))
        defended._write(folder)
    state_file.unlink(missing_ok=True)
    summary = _evaluate(job, defended, split, old, folder, part_of(progress, 0.6, 0.4))
    runs.write_result(folder / runs.SUMMARY_FILE, summary)
    finish(folder)
    progress(1)
    return defended


@dataclass(frozen=True)
class _Side:
    """What one model, undefended or defended, scored."""

    attacks: dict[tuple[str, float], Tensor]
    replays: dict[str, Tensor]
    error_to_original: Tensor
    psnr: float
    ssim: float
    seconds: float
    examples: dict[str, Tensor]


def _evaluate(
    job: Job, defended: Defended, split: Split, old: Tensor, folder: Path, progress: Progress
) -> DefenceSummary:
    eps, held_out = job.budgets[0], split.report
    others = (eps / 2, 2 * eps) if 2 * eps <= 1 or not held_out.bounded else (eps / 2,)
    few, more = (
        held_out.subset(evenly_spaced(len(held_out), n * _REPORTED_IMAGES)) for n in (1, 2)
    )
    sides, job = [], replace(job, samples=few, budgets=(eps, *others))
    for number, (name, model) in enumerate((("before", job.model), ("after", defended))):
        own, part = replace(job, model=model), part_of(progress, number / 2, 0.5)
        work_on(own, folder / name, False, part_of(part, 0, 0.75))
        if len(more) > 1:
            shared = replace(
                own, samples=more, budgets=(eps,), settings=replace(job.settings, universal=True)
            )
            work_on(shared, folder / f"{name}-universal", False, part_of(part, 0.75, 0.25))
        with traced(model, few.probe()) as tracer:
            sides.append(_side(own, tracer, folder, name, old))
            origin = replace(own, budgets=(eps,)).origin(tracer, "defend")
    before, after = sides
    examples = {
        f"{name}.{k}": v
        for name, side in (("before", before), ("after", after))
        for k, v in side.examples.items()
    }
    storage.write_tensors(folder / runs.EXAMPLES_FILE, examples)
    attacks = [_row(*key, before.attacks[key], after.attacks[key]) for key in before.attacks]
    sizes = [sum(p.numel() for p in model.parameters()) for model in (job.model, defended)]
    return DefenceSummary(
        format=runs.FORMAT,
        method=defended._plan.method,
        fresh=attacks[0],
        error_to_original=_row(
            "Error against the original input",
            eps,
            before.error_to_original,
            after.error_to_original,
        ),
        other_attacks=tuple(attacks[1:]),
        replayed=tuple(
            _row(name, eps, before.replays[name], after.replays[name]) for name in before.replays
        ),
        results=Audit(folder / "after").results,
        clean_psnr=(before.psnr, after.psnr),
        clean_ssim=(before.ssim, after.ssim),
        parameters=tuple(sizes),
        seconds=(before.seconds, after.seconds),
        max_psnr_drop=defended._plan.max_psnr_drop,
        pictures=few.are_pictures,
        origin=origin,
    )


def _side(job: Job, tracer: Tracer, folder: Path, name: str, old: Tensor) -> _Side:
    eps, samples, everything = job.budgets[0], job.samples, range(len(job.samples))
    scores = [Shards(folder / name, number).scores()[0] for number in range(len(job.budgets))]
    attacks = {
        ("Fresh attack on each input", e): s["damage"]
        for e, s in zip(job.budgets, scores, strict=True)
    }
    if (folder / f"{name}-universal").exists():
        universal, _ = Shards(folder / f"{name}-universal", 0).scores()
        attacks["Fresh universal attack", eps] = universal["damage"]
    batches = Batches.suited_to(samples.shape, tracer.device, job.batch_size)
    campaign = Campaign(tracer, samples, job.settings, eps, batches)
    replays = {
        "Old universal perturbation, replayed": campaign.replay(everything, lambda _: old[:1])[0],
        "Old per-input perturbations, replayed": campaign.replay(
            everything, Shards(folder / "before", 0).perturbations
        )[0],
    }
    shown, own = evenly_spaced(len(samples), _SHOWN_CASES), Shards(folder / name, 0)
    cases = [example(job, tracer, index, own.perturbations([index]), eps) for index in shown]

    def clean_pass(indices: list[int]) -> tuple[Tensor | None, float]:
        scorer, start = campaign.scorer(indices), time.perf_counter()
        output = scorer.reconstruct(scorer.clean).cpu()
        seconds = (time.perf_counter() - start) / len(indices)
        return quality.ssim(scorer.clean, output) if samples.are_pictures else None, seconds

    passes = [
        list(batches.over(everything, clean_pass)) for _ in range(1 if tracer.encoder_only else 5)
    ]
    similarities = [values for values, _ in passes[0] if values is not None]
    return _Side(
        attacks,
        replays,
        scores[0]["error_to_original"],
        quality.psnr(float(scores[0]["clean_error"].square().mean()) / samples.values_each),
        float(torch.cat(similarities).mean()) if similarities else torch.nan,
        min(seconds for repeat in passes for _, seconds in repeat),
        {part: torch.cat([case[part] for case in cases]) for part in cases[0]},
    )


def _row(name: str, eps: float, before: Tensor, after: Tensor) -> Row:
    return Row(name, eps, float(before.mean()), float(after.mean()), paired_ratio(after, before))

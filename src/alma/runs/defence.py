"""Train a defence into a folder, then audit the model without it and with it."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.defence.defended import Defended, is_defence_folder, restore
from alma.defence.fitting import Split, fit, universal_perturbation
from alma.defence.places import choose_places
from alma.defence.plan import Plan
from alma.model.fingerprints import weights_digest
from alma.progress import Progress, part_of
from alma.results import DefenceSummary, Row, quality
from alma.rows import evenly_spaced, row_mean
from alma.runs.audit import finish, run_audit
from alma.runs.job import Job
from alma.runs.statistics import paired_ratio
from alma.search.attack import Attack, joined
from alma.store import files
from alma.store.contents import EXAMPLES_FILE, RUN_FILE
from alma.store.run_store import RunStore
from alma.store.shards import Shards

_REPORTED_IMAGES = 32, 64  # attacked one by one, and universally
_SHOWN_CASES = 3
_OLD, _STATE = "progress/00-old.safetensors", "progress/00-training.safetensors"


def run_defence(
    job: Job, plan: Plan, given: Tensor | None, folder: Path, overwrite: bool, progress: Progress
) -> tuple[Defended, DefenceSummary]:
    split, threat = Split.of(job.samples), job.threats[0]
    digest = weights_digest({"given": given})
    with ExitStack() as held:
        with job.traced() as tracer:
            if plan.places is not None:  # a wrong name is refused before the folder is taken
                choose_places(tracer, job.samples.probe().to(tracer.device), plan.places)
            claim = job.claimed(tracer, folder, "defend", overwrite, plan, perturbation=digest)
            store = held.enter_context(claim)
        if not store.has(_OLD):
            if given is None:
                part = part_of(progress, 0, 0.05)
                given = universal_perturbation(job.model, split.training, plan, threat, part)
            files.write_tensors(store.output(_OLD), {"perturbation": given})
        old = files.read_tensors(folder / _OLD)["perturbation"]
        if is_defence_folder(folder):
            defended = restore(folder, lambda _: job.model)
        else:
            part = part_of(progress, 0.05, 0.55)
            defended = fit(job.model, split, plan, threat, old, store.output(_STATE), part)
            defended.write(store)
        store.remove(_STATE)
        summary = _evaluate(job, defended, split, old, store, part_of(progress, 0.6, 0.4))
        finish(store, summary)
    progress(1)
    return defended, summary


def _evaluate(
    job: Job, defended: Defended, split: Split, old: Tensor, store: RunStore, progress: Progress
) -> DefenceSummary:
    eps, held_out = job.budgets[0], split.report
    others = (eps / 2, 2 * eps) if 2 * eps <= 1 or not held_out.bounded else (eps / 2,)
    few, more = (held_out.subset(evenly_spaced(len(held_out), n)) for n in _REPORTED_IMAGES)
    threats = tuple(replace(job.threats[0], eps=size) for size in (eps, *others))
    damages, costs, examples = [], [], dict[str, Tensor]()
    for number, (name, model) in enumerate((("before", job.model), ("after", defended))):
        own, part = replace(job, model=model), part_of(progress, number / 2, 0.5)
        each = replace(own, samples=few, threats=threats)
        audit = _audit(each, store.folder / name, part_of(part, 0, 0.75))
        if len(more) > 1:
            shared = replace(own, samples=more, settings=replace(job.settings, universal=True))
            _audit(shared, store.folder / f"{name}-universal", part_of(part, 0.75, 0.25))
        with each.traced() as tracer:
            attack, origin = each.attack(tracer), own.origin(tracer, "defend")
            damages.append(_damages(each, attack, store.folder, name, old))
            costs.append(_costs(attack))
            deltas = Shards(RunStore(store.folder / name), 0).perturbations
            cases = attack.replay(evenly_spaced(len(few), _SHOWN_CASES), deltas)
            examples |= {f"{name}.{k}": v for k, v in joined(c.tensors for c in cases).items()}
    files.write_tensors(store.output(EXAMPLES_FILE), examples)
    fresh, *attacks, error, universal, per_input = (
        Row(*key, float(before.mean()), float(after.mean()), paired_ratio(after, before))
        for (key, before), after in zip(damages[0].items(), damages[1].values(), strict=True)
    )
    psnr, ssim, parameters, seconds = zip(*costs, strict=True)
    return DefenceSummary(
        files.FORMAT, defended.plan.method, fresh, error, tuple(attacks), (universal, per_input),
        audit.results, psnr, ssim, parameters, seconds, defended.plan.max_psnr_drop,
        few.are_pictures, origin,
    )  # fmt: skip


def _audit(job: Job, folder: Path, progress: Progress) -> Any:
    # Where there is no run, overwriting only lets the user's own files stay beside ours.
    return run_audit(job, folder, not RunStore(folder).has(RUN_FILE), progress)


def _damages(
    job: Job, attack: Attack, folder: Path, name: str, old: Tensor
) -> dict[tuple[str, float], Tensor]:
    """Return one model's damage to each input, for every row of the report."""
    eps, store = job.budgets[0], RunStore(folder / name)
    scores = {e: Shards(store, number).scores()[0] for number, e in enumerate(job.budgets)}
    found = {("Fresh attack on each input", e): own["damage"] for e, own in scores.items()}
    if (shared := folder / f"{name}-universal").exists():
        found["Fresh universal attack", eps] = Shards(RunStore(shared), 0).scores()[0]["damage"]
    found["Error against the original input", eps] = scores[eps]["error_to_original"]
    before = Shards(RunStore(folder / "before"), 0).perturbations
    olds = {"universal perturbation": lambda _: old[:1], "per-input perturbations": before}
    for kind, deltas in olds.items():
        outcomes = attack.replay(attack.scored, deltas)
        found[f"Old {kind}, replayed", eps] = joined(o.scores for o in outcomes)["damage"]
    return found


def _costs(attack: Attack) -> tuple[float, float, int, float]:
    """Return a model's clean PSNR and SSIM, its parameters, and its seconds for each input."""
    tracer, errors, similarities, seconds = attack.problem.tracer, [], [], []

    def clean_pass(indices: list[int]) -> None:
        clean, start = attack.inputs(indices), time.perf_counter()
        output = tracer.reconstruct(clean, indices).cpu()
        seconds.append((time.perf_counter() - start) / len(indices))
        errors.append(row_mean((output - clean.cpu()).square()))
        alike = quality.ssim(clean, output) if attack.samples.are_pictures else None
        similarities.append(torch.tensor([torch.nan]) if alike is None else alike)

    for _ in range(1 if tracer.encoder_only else 5):
        list(attack.batches.over(attack.scored, clean_pass))
    error, similarity = (float(torch.cat(values).mean()) for values in (errors, similarities))
    size = sum(parameter.numel() for parameter in tracer.model.parameters())
    return quality.psnr(error), similarity, size, min(seconds)

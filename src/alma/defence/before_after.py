"""Attack a model without its defence and with it, on inputs that played no part in making it."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.auditing.audit_run import run_audit
from alma.auditing.intervals import paired_ratio
from alma.auditing.job import Job
from alma.auditing.store import files
from alma.auditing.store.contents import EXAMPLES_FILE, RUN_FILE
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.data.examples import Examples
from alma.data.image import similarity
from alma.defence.attacker import Attacker
from alma.defence.defence_summary import DefenceSummary, Headline, Row
from alma.defence.defended import Defended
from alma.defence.incidents.shared_spans import with_alarms_of
from alma.defence.making import DefenceMaker, some_of
from alma.model import Autoencoder
from alma.model.feeding import has_rows
from alma.problem.goals.goal import Goal
from alma.problem.scores import Scores
from alma.progress import Progress, part_of, silent
from alma.rows import evenly_spaced, row_norm
from alma.search.attack import Attack, Deltas
from alma.search.batch_size import BatchSize
from alma.search.outcome import scores_of
from alma.tensor_files import write_tensors

_REPORTED_IMAGES = 32, 64  # attacked one by one, and universally
_SHOWN_CASES = 3
_FEWEST_SERVED_STEPS = 16
_STEPS_FOR_INCIDENTS = 60
"""An estimate takes the whole search there, since a few steps hide no incident."""
_FRESH = "Fresh attack on each input"


def estimate(job: Job, fitting: DefenceMaker, defended: Defended) -> Headline:
    """Tell by a short attack whether much was gained. It takes little beside the training."""
    plan = defended.plan
    steps, count = (6, 8) if plan.method == "hmc" else (min(max(plan.length // 20, 3), 20), 16)
    steps = _STEPS_FOR_INCIDENTS if job.samples.windows else steps
    if job.samples.served:
        job, steps = as_served(job, fitting), min(steps, _FEWEST_SERVED_STEPS // 2)
    else:
        job = only(job, some_of(fitting.held_out, _enough(job, count)))
        job = with_alarms_of(defended.audited, job)
    settings = replace(job.settings, steps=steps, time=None)  # and so few scoring draws
    job = replace(job, settings=settings, plan=None)

    def attacked(side: Job) -> Scores:
        with side.traced() as tracer:
            attack = side.attack(tracer)
            if side.samples.windows:
                return scores_of(attack.run(attack.scored))
            short = Attacker(attack.problem, side.samples, (), steps, count, plan.seed)
            outcomes = attack.replay(
                attack.scored, lambda rows: short.attack(attack.inputs(rows), rows, plan.seed)
            )
            return scores_of(outcomes)

    scores = attacked(job), attacked(replace(job, model=_like(job, defended)))
    before, after = (float(harm.mean()) for harm in _harms(job.goal, *scores))
    return Headline(plan.method, before, after, _floor(job), defended.cost, plan.train)


def evaluate(
    job: Job,
    fitting: DefenceMaker,
    defended: Defended,
    old: Tensor | None,
    store: RunStore,
    progress: Progress,
) -> DefenceSummary | None:
    """Audit both models into the folder. Only the first worker gets the summary."""
    eps, held_out = job.budgets[0], fitting.held_out
    beside = (eps / 2, 2 * eps) if 2 * eps <= 1 or not job.samples.bounded else (eps / 2,)
    sizes = (eps, *beside) if math.isfinite(eps) else (eps,)
    counts, untimed = [_enough(job, count) for count in _REPORTED_IMAGES], job
    if job.plan:
        counts = [min(counts[0], job.plan.inputs), min(counts[1], 2 * job.plan.inputs)]
        settings = replace(job.settings, steps=job.plan.steps, time=None)
        untimed = replace(job, settings=settings, plan=None)
    few, more = (only(untimed, some_of(held_out, count)) for count in counts)
    few = with_alarms_of(defended.audited, few)
    few = replace(few, threats=tuple(replace(few.threats[0], eps=size) for size in sizes))
    more = replace(more, settings=replace(more.settings, universal=True))
    sides = {"before": few, "after": replace(few, model=_like(few, defended))}
    for number, (name, side) in enumerate(sides.items()):
        part = part_of(progress, number / 2, 0.5)
        audit = _audit(side, store.folder / name, part_of(part, 0, 0.75))
        if len(more.samples) > 1 and job.can_be_universal:
            shared = replace(more, model=_like(more, defended)) if number else more
            _audit(shared, store.folder / f"{name}-universal", part_of(part, 0.75, 0.25))
    served = _served_row(untimed, fitting, defended, store) if job.samples.served else None
    if not job.workers.leads:
        return None
    scores, costs, examples = [], [], dict[str, Tensor]()
    for name, side in sides.items():
        with side.traced() as tracer:
            attack, origin = (
                side.attack(tracer),
                replace(job, model=side.model).origin(tracer),
            )
            scores.append(_scores(side, attack, store.folder, name, old))
            costs.append(_costs(attack))
            deltas = Shards(RunStore(store.folder / name), 0).perturbations
            cases = attack.replay(
                evenly_spaced(len(side.samples), _SHOWN_CASES), deltas, bool(side.samples.windows)
            )
            shown = Examples.joined(case.examples for case in cases)
            examples |= {f"{name}.{part}": values for part, values in shown.named().items()}
    write_tensors(store.output(EXAMPLES_FILE), examples)
    before, after = scores
    fresh, *others = (_row(*key, *_harms(job.goal, before[key], after[key])) for key in before)
    attacks, replayed = others[: -1 - (old is not None)], others[-1 - (old is not None) :]
    errors = (side[_FRESH, eps].error_to_original for side in scores)
    error = _row("Error against the original input", eps, *errors)
    ssim, parameters, seconds = zip(*costs, strict=True)
    cost, psnr = fitting.cost_of(defended)
    return DefenceSummary(
        files.FORMAT, defended.plan.method, fresh, error, tuple(attacks), tuple(replayed),
        audit.results, psnr, ssim, parameters, seconds, defended.plan.max_psnr_drop,
        job.samples.are_pictures, origin, _floor(few), cost, defended.plan.train,
        served, audit.summary.columns if audit.summary.series else (),
    )  # fmt: skip


def as_served(job: Job, fitting: DefenceMaker) -> Job:
    """Return the job for a few held-out pictures, at the size at which they are served."""
    served = job.samples.served
    assert served is not None
    count = max(_REPORTED_IMAGES[0] * job.samples.values_each // served.values_each, 2)
    return only(replace(job, samples=served), some_of(fitting.served(fitting.held_out), count))


def _served_row(job: Job, fitting: DefenceMaker, defended: Defended, store: RunStore) -> Row | None:
    """Attack whole pictures, for about the work that the crops get."""
    few = as_served(job, fitting)
    share = (
        _REPORTED_IMAGES[0] * job.samples.values_each / few.samples.values_each / len(few.samples)
    )
    budget = job.settings.budget
    steps = min(max(round(share * budget), _FEWEST_SERVED_STEPS), budget)
    few, scores = replace(few, settings=replace(few.settings, steps=steps)), []
    for name, side in (("before", few), ("after", replace(few, model=_like(few, defended)))):
        _audit(side, store.folder / f"{name}-served", silent)
        if job.workers.leads:
            scores.append(Shards(RunStore(store.folder / f"{name}-served"), 0).scores())
    name = f"The same at {few.samples.shape[2]}×{few.samples.shape[1]}, as it is served"
    return _row(name, job.budgets[0], *_harms(job.goal, *scores)) if scores else None


def reported(job: Job, held_out: Sequence[int]) -> Job:
    """Return the job for the most inputs that a report attacks one by one."""
    return only(job, some_of(held_out, _enough(job, _REPORTED_IMAGES[0])))


def only(job: Job, rows: Sequence[int]) -> Job:
    """Return the job for some of its inputs, each with its own limits and arguments."""

    def cut(limit: Any) -> Any:
        if isinstance(limit, tuple):
            return tuple(map(cut, limit))
        own = isinstance(limit, Tensor) and limit.ndim > len(job.samples.shape) and len(limit) > 1
        return limit[list(rows)] if own else limit

    def taken(value: Any) -> Any:
        return value[list(rows)] if isinstance(value, Tensor) else [value[row] for row in rows]

    names = ("tolerance", "bounds", "increment", "only")
    limits = {name: cut(getattr(job.threats[0], name)) for name in names}
    threats, model = tuple(replace(threat, **limits) for threat in job.threats), job.model
    if model.arguments:
        own = {k: taken(v) if has_rows(v) else v for k, v in model.arguments.items()}
        model = model.changed(arguments=own)
    samples, goal = job.samples.subset(rows), job.goal.only(rows)
    return replace(job, model=model, samples=samples, threats=threats, goal=goal)


def _like(job: Job, defended: Defended) -> Autoencoder:
    """Return the defended model, with the arguments of this job's inputs."""
    return (
        defended.changed(arguments=job.model.arguments) if defended.arguments else defended.audited
    )


def _enough(job: Job, count: int) -> int:
    """Return how many inputs to attack: `count`, or more small ones for a detector.

    A success rate needs many more inputs than a mean does, and a table's rows are cheap.
    """
    plenty = min(2**10 * count // job.samples.values_each, 32 * count)
    return max(count, plenty) if job.goal.stops_at_threshold else count


def _harms(goal: Goal, before: Scores, after: Scores) -> tuple[Tensor, Tensor]:
    """Measure from the undefended model's clean scores, so that a worse start is no gain."""
    start = before.clean_score

    def harm(score: Tensor) -> Tensor:
        if goal.stops_at_threshold:
            return goal.met(score)[~goal.met(start)].float()
        return goal.sign * (score - start)

    return harm(before.score), harm(after.score)


def _floor(job: Job) -> float | None:
    """Return the mean damage that a change of brightness does to a perfect model."""
    threat, rows = job.threats[0], range(len(job.samples))
    if not (job.goal.is_damage and job.samples.are_pictures) or threat.max_changed:
        return None
    clean = job.samples.take(rows)
    shifted = (threat.apply(clean, rows, torch.full_like(clean, side)) for side in (-1, 1))
    return float(torch.maximum(*(row_norm(side - clean) for side in shifted)).mean())


def _row(name: str, eps: float, before: Tensor, after: Tensor) -> Row:
    return Row(name, eps, float(before.mean()), float(after.mean()), paired_ratio(after, before))


def _audit(job: Job, folder: Path, progress: Progress) -> Any:
    job = replace(job, is_part=True)
    # Where there is no run, overwriting only lets the user's own files stay beside ours.
    return run_audit(job, folder, not RunStore(folder).has(RUN_FILE), progress)


def _scores(
    job: Job, attack: Attack, folder: Path, name: str, old: Tensor | None
) -> dict[tuple[str, float], Scores]:
    """Return one model's scores, for every row of the report."""
    eps, store = job.budgets[0], RunStore(folder / name)
    found = {(_FRESH, e): Shards(store, n).scores() for n, e in enumerate(job.budgets)}
    if (shared := folder / f"{name}-universal").exists():
        found["Fresh universal attack", eps] = Shards(RunStore(shared), 0).scores()
    before = Shards(RunStore(folder / "before"), 0).perturbations
    olds: dict[str, Deltas] = {} if old is None else {"universal perturbation": lambda _: old[:1]}
    for kind, deltas in (olds | {"per-input perturbations": before}).items():
        outcomes = attack.replay(attack.scored, deltas)
        found[f"Old {kind}, replayed", eps] = scores_of(outcomes)
    return found


def _costs(attack: Attack) -> tuple[float, int, float]:
    """Return a model's clean SSIM, its parameters, and its seconds for each input."""
    tracer, similarities, seconds = attack.problem.tracer, [], []
    samples = attack.samples.for_model
    batches = BatchSize.suited_to(tracer, samples) if attack.samples.windows else attack.batches

    def clean_pass(indices: list[int]) -> None:
        clean, start = samples.take(indices).to(attack.device), time.perf_counter()
        output = tracer.on(indices).reconstruct(clean, indices).cpu()
        seconds.append((time.perf_counter() - start) / len(indices))
        alike = similarity.ssim(clean, output) if attack.samples.are_pictures else None
        similarities.append(torch.tensor([torch.nan]) if alike is None else alike)

    for _ in range(1 if tracer.encoder_only else 5):
        list(batches.over(attack.scored, clean_pass))
    size = sum(parameter.numel() for parameter in tracer.model.parameters())
    return float(torch.cat(similarities).mean()), size, min(seconds)

"""The public functions. They accept what users have, and hand the core what it needs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alma.data import Reading
from alma.defence.defended import Defended
from alma.defence.fitting import Split, checked_perturbations, fit
from alma.defence.plan import Plan
from alma.errors import AlmaError
from alma.goals import Damage, Goal
from alma.goals.function import Function
from alma.loading.models import wrap
from alma.loading.samples import samples_for
from alma.progress import Progress, silent
from alma.results import AttackResult, Conditioning
from alma.runs.audit import Audit, run_audit
from alma.runs.defence import run_defence
from alma.runs.job import Job
from alma.runs.options import pick, takes
from alma.search.settings import Settings
from alma.threats import Threat
from alma.threats.eps import DEFAULT_EPS, parse_budgets, parse_number


def job_for(
    model: nn.Module, data: Any, eps: Any, options: dict[str, Any], progress: Progress = silent
) -> Job:
    """Check every option, and open the data. The functions and the commands all start here."""
    wrapped, goal = wrap(model), options.get("goal") or Damage()
    if isinstance(goal, type) or not (isinstance(goal, Goal) or callable(goal)):
        raise AlmaError("Give a goal such as alma.goals.Damage(), or a function.")
    goal, kind = goal if isinstance(goal, Goal) else Function(goal), options.get("threat", Threat)
    bounded, settings = wrapped.value_range is not None, pick(Settings, options)
    threats = tuple(pick(kind, options, eps=size, bounded=bounded) for size in parse_budgets(eps))
    samples = samples_for(wrapped, data, pick(Reading, options), progress)
    return Job(wrapped, samples, threats, settings, goal)


@takes(Reading, "size", "layout")
@takes(Settings)
@takes(Threat)
def attack(
    model: nn.Module,
    images: Any,
    eps: float | str = DEFAULT_EPS,
    *,
    goal: Goal | Callable[..., Tensor] | None = None,
    threat: type[Threat] = Threat,
    progress: Progress = silent,
    **options: Any,
) -> AttackResult:
    """Find the change of at most `eps` that is worst for each input.

    A stronger attack may find more. `audit` also checks whether the figure can be trusted.

    Args:
        model: An `Autoencoder`, or a module that takes and returns images in [0, 1].
        images: A tensor, an array, a path, a `Dataset` or a `DataLoader`.
        eps: The budget, in [0, 1] pixel units.
        goal: One of `alma.goals`, or a function `(model, attacked, clean)` of one value per
            input, to raise. The default is `Damage`.
        threat: A subclass of `alma.threats.Threat`, for a rule of your own.
        progress: Called with the share of the work that is done.
    """
    job = job_for(model, images, parse_number(eps), options | {"goal": goal, "threat": threat})
    with job.traced() as tracer:
        return job.attack(tracer).result(progress)


@takes(Reading, "size", "layout")
@takes(Settings, "estimator", "kappa_cap")
def conditioning(
    model: nn.Module, images: Any, *, progress: Progress = silent, **options: Any
) -> Conditioning:
    """Measure σ_max, σ_min and κ of every layer, in execution order.

    Args:
        images: Only the first few are read.
    """
    job = job_for(model, images, 0, options | {"limit": 4})
    with job.traced() as tracer:
        return job.conditioning(tracer, progress)


@takes(Reading, "size", "layout")
@takes(Settings)
@takes(Threat)
def audit(
    model: nn.Module,
    images: Any,
    eps: float | str | Sequence[float | str] = DEFAULT_EPS,
    *,
    goal: Goal | Callable[..., Tensor] | None = None,
    threat: type[Threat] = Threat,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    export_png: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Audit:
    """Attack at each `eps`, check the verdict, measure the conditioning, and write a report.

    Args:
        goal, threat: See `attack`.
        out: Write finished work here as it goes, so that the same call can resume.
            Without it, call `save` on the result.
        overwrite: Replace a different run in `out`.
        export_png: Also write the attacked images as PNG files.
    """
    job = job_for(model, images, eps, options | {"goal": goal, "threat": threat})
    folder = None if out is None else Path(out)
    return run_audit(replace(job, export_png=export_png), folder, overwrite, progress)


@takes(Reading, "size", "layout")
@takes(Settings, "effort", "seed")
@takes(Plan)
@takes(Threat, "norm")
def defend(
    model: nn.Module,
    images: Any,
    eps: float | str = DEFAULT_EPS,
    *,
    places: Sequence[str] | None = None,
    perturbations: Tensor | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Defended:
    """Return a copy of `model` with trained filters. It is an `Autoencoder`, with a `save` method.

    Args:
        images: Thousands are best. A quarter of them is kept out of training.
        places: The layers to put filters before. The default follows the conditioning profile.
        perturbations: The universal perturbations for `paper`. The default is to fit one.
        out: Save the defence here with a before-and-after report, whose attacks take `effort`.
            The same call can resume.
    """
    named = (places,) if isinstance(places, str) else None if places is None else tuple(places)
    plan = pick(Plan, options, eps=parse_number(eps), places=named)
    job = job_for(model, images, plan.eps, options | {"steps": None})
    given = checked_perturbations(perturbations, job.samples, plan)
    if out is None:
        return fit(job.model, Split.of(job.samples), plan, job.threats[0], given, progress=progress)
    return run_defence(job, plan, given, Path(out), overwrite, progress)[0]

"""The public functions that measure a model."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from torch import Tensor

from alma.api.bar import own_or_bar
from alma.api.jobs import DATA_KEYWORDS, cautions, job_for, warn
from alma.api.keywords import AttackKeywords, AuditKeywords, ConditioningKeywords
from alma.api.python_call import python_call
from alma.auditing.attack_result import AttackResult
from alma.auditing.attack_run import run_attack
from alma.auditing.audit_run import Audit, run_audit
from alma.data import DataOptions
from alma.loading.named_goals import Question
from alma.loading.transfer import Transfer
from alma.model.restore import one_at_a_time
from alma.option_groups import takes
from alma.paper.conditioning.measured import Conditioning
from alma.problem.goals.goal import Goal
from alma.problem.threats.eps import DEFAULT_EPS, parse_number
from alma.problem.threats.threat import Threat
from alma.progress import Progress
from alma.proofs.proof_options import Proving
from alma.search.settings import Settings


@one_at_a_time()
@takes(DataOptions, *DATA_KEYWORDS)
@takes(Transfer)
@takes(Settings)
@takes(Threat)
@takes(Question, "threshold", "error", "normal", "alarm")
def attack(
    model: Any,
    images: Any,
    eps: float | str = DEFAULT_EPS,
    *,
    goal: Goal | Callable[..., Tensor] | str | None = None,
    threat: type[Threat] = Threat,
    progress: Progress | None = None,
    **options: Unpack[AttackKeywords],
) -> AttackResult:
    """Find the change of at most `eps` that is worst for each input.

    A stronger attack may find more. `audit` also checks whether the figure can be trusted.

    Args:
        model: An `Autoencoder`, a module that takes and returns images in [0, 1], a Keras model, or
            a fitted detector of PyOD.
        images: A tensor, an array, a path, a `Dataset`, a `DataLoader` or a `DataFrame`.
        eps: The budget, in [0, 1] pixel units, or for raw data in the model's.
        goal: One of `alma.goals`, or a function `(model, attacked, clean)` of one value per
            input, to raise. The default is `Damage`.
        threat: A subclass of `alma.threats.Threat`, for a rule of your own.
        progress: Called with the share of the work that is done. The default is a bar, on a
            terminal or in a notebook.
    """
    job = job_for(model, images, parse_number(eps), {**options, **_asked(goal, threat)})
    warn(cautions(job))
    with own_or_bar(progress, "Attacking") as report:
        result, warnings = run_attack(job, report)
    warn(warnings)
    return result


@one_at_a_time()
@takes(DataOptions, "size", "layout")
@takes(Settings, "estimator", "kappa_cap")
def conditioning(
    model: Any,
    images: Any,
    *,
    progress: Progress | None = None,
    **options: Unpack[ConditioningKeywords],
) -> Conditioning:
    """Measure σ_max, σ_min and κ of every layer, in execution order.

    Args:
        images: Only the first few are read.
    """
    job = job_for(model, images, 0, {**options, "limit": 4})
    with own_or_bar(progress, "Measuring") as report, job.traced() as tracer:
        return job.conditioning(tracer, report)


@one_at_a_time()
@takes(DataOptions, *DATA_KEYWORDS)
@takes(Transfer)
@takes(Settings)
@takes(Threat)
@takes(Question, "threshold", "error", "normal", "alarm")
@takes(Proving)
def audit(
    model: Any,
    images: Any,
    eps: float | str | Sequence[float | str] = DEFAULT_EPS,
    *,
    goal: Goal | Callable[..., Tensor] | str | None = None,
    threat: type[Threat] = Threat,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    export_png: bool = False,
    progress: Progress | None = None,
    **options: Unpack[AuditKeywords],
) -> Audit:
    """Attack at each `eps`, check the verdict, measure the conditioning, and write a report.

    Args:
        goal, threat: See `attack`.
        out: Write finished work here as it goes, so that the same call can resume. After
            an interrupt, it holds a report of the best so far. Without it, call `save`
            on the result.
        overwrite: Replace a different run in `out`.
        export_png: Also write the attacked images as PNG files.
    """
    asked = {**options, **_asked(goal, threat)}
    job = job_for(
        model, images, eps, asked, call=python_call("audit", {"eps": eps, **asked, "out": out})
    )
    warn(cautions(job))
    folder = None if out is None else Path(out)
    with own_or_bar(progress, "Auditing") as report:
        return run_audit(replace(job, export_png=export_png), folder, overwrite, report)


def _asked(goal: Any, threat: type[Threat]) -> dict[str, Any]:
    return {"goal": goal, "threat": threat, "mixed_sizes": True}

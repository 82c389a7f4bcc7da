"""The public functions that make a model tougher."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from alma.api.bar import own_or_bar
from alma.api.jobs import DATA_KEYWORDS, cautions, job_for, require_one_budget, warn
from alma.api.keywords import DefendKeywords
from alma.api.python_call import python_call
from alma.data import DataOptions
from alma.defence.defence_run import defend_in_memory, run_defence
from alma.defence.defended import Defended
from alma.defence.making import checked_perturbations
from alma.defence.plan import LIMITS, Plan, Serving
from alma.errors import AlmaError
from alma.loading.named_goals import Question
from alma.model.restore import one_at_a_time
from alma.option_groups import pick, takes
from alma.problem.goals.goal import Goal
from alma.problem.threats.eps import DEFAULT_EPS, parse_number
from alma.problem.threats.threat import Threat
from alma.progress import Progress
from alma.report import defence_wording, wording
from alma.search.settings import Settings


@one_at_a_time()
@takes(DataOptions, *DATA_KEYWORDS, "crops")
@takes(Settings, "effort", "time", "seed")
@takes(Plan)
@takes(Serving)
@takes(Question, "threshold", "error", "normal", "alarm")
@takes(Threat, *LIMITS)
def defend(
    model: nn.Module,
    images: Any,
    eps: float | str = DEFAULT_EPS,
    *,
    goal: Goal | Callable[..., Tensor] | str | None = None,
    places: Sequence[str] | None = None,
    perturbations: Tensor | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Unpack[DefendKeywords],
) -> Defended:
    """Return a tougher copy of `model`. It is an `Autoencoder`, with a `save` method.

    With `method="tune"`, its `module` is of the model's own class. Warns if little was gained.

    Args:
        images: Thousands are best. A quarter of them is kept out of training.
        goal: What the attacker wants, from `alma.goals` or as a function. The default is damage.
        places: The layers to put filters before. The default follows the conditioning profile.
        perturbations: The universal perturbations for `paper`. The default is to fit one.
        out: Save the defence here with a before-and-after report, whose attacks take `effort`.
            The same call can resume.
    """
    named = (places,) if isinstance(places, str) else None if places is None else tuple(places)
    require_one_budget(options)
    plan = pick(Plan, options, eps=parse_number(eps), places=named)
    call = python_call("defend", {"eps": eps, "goal": goal, **options, "out": out})
    job = job_for(model, images, plan.eps, {**options, "steps": None, "goal": goal}, call=call)
    given = checked_perturbations(perturbations, job.samples, plan)
    warn(cautions(job))
    with torch.inference_mode(False), own_or_bar(progress, "Defending") as report:
        if out is None:
            defended, headline = defend_in_memory(job, plan, given, report)
        else:
            defended, summary = run_defence(job, plan, given, Path(out), overwrite, report)
            assert summary is not None
            if summary.costs_too_much:
                raise AlmaError(defence_wording.over_the_limit(summary))
            headline = summary.headline
            warn(
                f"The defence's figures are in doubt. {doubt}" for doubt in wording.doubts(summary)
            )
    if remedies := defence_wording.remedies(headline):
        warn([" ".join([defence_wording.shortfall(headline), *remedies])])
    return defended

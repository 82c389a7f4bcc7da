"""The public functions that make a model tougher."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alma.api.jobs import job_for
from alma.data import Reading
from alma.defence.defended import Defended
from alma.defence.fitting import Split, checked_perturbations, fit
from alma.defence.plan import Plan
from alma.progress import Progress, silent
from alma.runs.defence import run_defence
from alma.runs.options import pick, takes
from alma.search.settings import Settings
from alma.threats import Threat
from alma.threats.eps import DEFAULT_EPS, parse_number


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

"""Load the model and the data that a command's options name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from typer import Context

from alma.api.bar import announce
from alma.api.jobs import job_for
from alma.auditing.job import Job, Labels
from alma.cli import options as o
from alma.cli.terminal import complain, show_losses, working
from alma.data.data_options import parse_size
from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.loading.models import load
from alma.problem.threats.eps import DEFAULT_EPS
from alma.report.speaker import Speaker
from alma.search.workers import Workers


def open_job(context: Context, workers: Workers | None = None, **changed: Any) -> Job:
    given: Any = context.params | {"size": parse_size(context.params.get("size"))} | changed
    device, workers = o.parse_device(given["device"], workers is not None), workers or Workers()
    with working("Reading", workers.leads) as progress:
        model = load(given["model"], **o.parse_hints(given))

        def job_on(place: torch.device) -> Job:
            eps = given.get("eps") or DEFAULT_EPS
            return job_for(model.to(place), given["data"], eps, given, progress, o.call_of(context))

        job = _where_it_runs(job_on, device, may_move=given["device"] == "auto")
    if context.info_name not in ("audit", "attack"):  # which say it beside their verdict
        show_losses(job.samples.notes)
        for warning in job.model.about.warnings if workers.leads else ():
            _warn(warning)
    labels = Labels(given["model"], given["data"], o.command_line(context))
    job = replace(job, workers=workers, labels=labels, begun=context.obj.begun)
    return replace(job, reporter=Speaker(announce, _warn))


def _where_it_runs(
    job_on: Callable[[torch.device], Job], device: torch.device, may_move: bool
) -> Job:
    """Try the CPU too. A model with integer layers, or tensors of its own, may run only there."""
    try:
        return job_on(device)
    except (AlmaError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        if device.type == "cpu":
            raise
        job = job_on(torch.device("cpu"))
        cause = first_line(error.__cause__ or error)
        said = f"The model runs on the CPU, and not on {device} ({cause})."
        if not may_move:
            raise AlmaError(f"{said} Give --device cpu.") from error
        _warn(f"{said} The CPU is used.")
        return job


def _warn(sentence: str) -> None:
    complain(sentence, "Warning: ")

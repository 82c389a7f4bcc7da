"""Load the model and the data that a command's options name."""

from dataclasses import replace
from typing import Any

from typer import Context

from alma.api.bar import announce
from alma.api.jobs import job_for
from alma.cli import options as o
from alma.cli.terminal import complain, show_left_out, working
from alma.compute.workers import Workers
from alma.loading.models import load
from alma.runs.job import Job, Labels
from alma.threats.eps import DEFAULT_EPS


def open_job(context: Context, workers: Workers | None = None, **changed: Any) -> Job:
    given: Any = context.params | {"size": o.parse_size(context.params["size"])} | changed
    device, workers = o.parse_device(given["device"], workers is not None), workers or Workers()
    with working("Reading", workers.leads) as progress:
        model = load(given["model"], **o.parse_hints(given)).to(device)
        job = job_for(model, given["data"], given.get("eps") or DEFAULT_EPS, given, progress)
    if context.info_name not in ("audit", "attack"):  # which say it beside their verdict
        show_left_out(job.samples.notes)
        for warning in job.model.about.warnings if workers.leads else ():
            complain(warning, "Warning: ")
    labels = Labels(given["model"], given["data"], o.command_line(context))
    return replace(job, workers=workers, labels=labels, begun=context.obj.begun, announce=announce)

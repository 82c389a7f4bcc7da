"""`alma demo`, `alma audit` and `alma attack`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Context

from alma import demo as bundled
from alma.api.jobs import job_for
from alma.atomic import write_bytes
from alma.auditing.audit_run import Interrupted, run_audit
from alma.auditing.gate import Gate
from alma.auditing.job import Job, Labels
from alma.auditing.rulings import exit_code
from alma.auditing.store.run_store import RunStore
from alma.auditing.summary import Summary
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.findings import show_audit
from alma.cli.inputs import open_job
from alma.cli.terminal import working
from alma.errors import choose
from alma.loading.named_goals import Question
from alma.loading.transfer import Transfer
from alma.option_groups import pick, takes
from alma.problem.goals.alarms import Hide
from alma.problem.threats.threat import Threat
from alma.proofs.proof_options import Proving
from alma.report.next_step import DEMO_PHOTOGRAPHS
from alma.search.settings import Settings
from alma.search.workers import launched_workers


@takes(o.Running, "device", "overwrite")
def demo(
    context: Context,
    kind: Annotated[str, "pictures, or detector for incidents in a log of sensors."] = "pictures",
    out: o.Out = Path("alma-demo"),
    **options: Any,
) -> None:
    """Audit a small bundled model on bundled data. Needs no network.

    Example: alma demo --out alma-demo
    """
    choose("kind", kind, ("pictures", "detector"))
    device, command = o.parse_device(options["device"]), o.command_line(context)
    job = _detector_demo(device, command) if kind == "detector" else _picture_demo(device, command)
    with working("Auditing") as progress:
        done = run_audit(replace(job, call=o.call_of(context)), out, options["overwrite"], progress)
    if kind == "pictures":
        _copy_photographs(RunStore(out))
    show_audit(done.summary, out)


def _copy_photographs(store: RunStore) -> None:
    with store.locked():
        for name in bundled.TRAINING_PHOTOGRAPHS:
            photograph = (bundled.photograph_folder() / name).read_bytes()
            write_bytes(store.output(f"{DEMO_PHOTOGRAPHS}/{name}"), photograph)


def _detector_demo(device: torch.device, command: str) -> Job:
    asked = {"goal": Hide(bundled.SLIDING_THRESHOLD), "columns": bundled.COLUMNS}
    asked |= {"window": bundled.WINDOW, "stride": 1, "alarm": "3/5", "group": "incident"}
    job = job_for(bundled.sliding_detector().to(device), bundled.LOG, "0.05,0.1,0.2", asked)
    return replace(job, labels=Labels("the demo detector", "a simulated pumping station", command))


def _picture_demo(device: torch.device, command: str) -> Job:
    model = bundled.shown_model().to(device)
    labels = Labels("the demo tokeniser", "scikit-image’s photographs", command)
    job = job_for(model, bundled.shown_crops(), "2/255,8/255", {"steps": 200})
    return replace(job, labels=labels)


@takes(Gate)
@takes(Proving)
@takes(Transfer)
@takes(Settings)
@takes(Threat)
@takes(Question)
@o.on_model_and_data
def audit(
    context: Context,
    model: o.Model,
    data: o.Data,
    eps: o.Eps = None,
    out: o.Out = Path("run"),
    **options: Any,
) -> None:
    """Attack a model, check the verdict, and write a report.

    Example: alma audit model.py:make_model photos/ --size 64 --eps 8/255 --out run
    """
    gate = pick(Gate, options)
    with launched_workers(o.parse_device(options["device"], shards=True)) as workers:
        job = open_job(context, workers, mixed_sizes=True)
        export = context.info_name == "attack" and job.samples.are_pictures
        try:
            with working("Attacking", workers.leads) as progress:
                job = replace(job, export_png=export)
                done = run_audit(job, out, options["overwrite"], progress, gate)
        except Interrupted as interrupted:
            _show(interrupted.summary, out, options["json"])
            raise
    if workers.leads:
        _show(done.summary, out, options["json"])
        raise typer.Exit(exit_code(done.summary.gate))


def _show(summary: Summary, out: Path, as_json: bool) -> None:
    if as_json:
        terminal.print_json(summary)
    else:
        show_audit(summary, out)
    for ruling in summary.gate:
        if ruling.code:
            terminal.complain(ruling.detail, "Failed: ")


ATTACK_HELP = """Audit a model, and also write the attacked pictures as PNG files within the budget.

Example: alma attack model.py:make_model photos/ --size 64 --eps 8/255 --out attacked
"""

"""`alma demo`, `alma audit` and `alma attack`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from typer import Context

from alma import demo as bundled
from alma.api.jobs import job_for
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.inputs import open_job
from alma.cli.terminal import say, working
from alma.loading.goals import Question
from alma.results import Summary, wording
from alma.results.gate import exit_code
from alma.results.wording import number
from alma.runs.audit import run_audit
from alma.runs.gate import Gate
from alma.runs.job import Labels
from alma.runs.options import pick, takes
from alma.search.settings import Settings
from alma.search.workers import launched_workers
from alma.threats import Threat


@takes(o.Running, "device", "overwrite")
def demo(context: Context, out: o.Out = Path("alma-demo"), **options: Any) -> None:
    """Audit a small bundled autoencoder on bundled photographs. Needs no network.

    Example: alma demo --out alma-demo
    """
    model = bundled.shown_model().to(o.parse_device(options["device"]))
    labels = Labels("the demo autoencoder", "scikit-image’s photographs", o.command_line(context))
    job = job_for(model, bundled.shown_crops(), "2/255,4/255,8/255", {"steps": 150})
    with working("Auditing") as progress:
        done = run_audit(replace(job, labels=labels), out, options["overwrite"], progress)
    _show(done.summary, out)


@takes(Gate)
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
        with working("Attacking", workers.leads) as progress:
            job = replace(job, export_png=export)
            done = run_audit(job, out, options["overwrite"], progress, gate)
    if not workers.leads:
        return
    if options["json"]:
        terminal.print_json(done.summary)
    else:
        _show(done.summary, out)
    for ruling in done.summary.gate:
        if ruling.code:
            terminal.complain(ruling.detail, "Failed: ")
    raise typer.Exit(exit_code(done.summary.gate))


ATTACK_HELP = """Audit a model, and also write the attacked pictures as PNG files within the budget.

Example: alma attack model.py:make_model photos/ --size 64 --eps 8/255 --out attacked
"""


def _show(summary: Summary, out: Path) -> None:
    say(wording.verdict(summary), "bold")
    rows = []
    for r in summary.results:
        figures = map(number, (r.mean_damage, r.max_damage, r.mean_noise_damage, r.psnr))
        rows.append([wording.budget(summary, r.eps), str(r.images), *figures])
    terminal.show_table(["eps", "inputs", "mean damage", "worst", "noise", "PSNR, dB"], rows)
    for blocker in summary.headline.blockers[:5]:
        say(f"{'Handled' if blocker.repaired else 'Not repaired'}: {blocker}.")
    terminal.show_doubts(wording.doubts(summary))
    for warning in (*summary.warnings, *(n for n in summary.origin.data_notes if "left out" in n)):
        say(warning, "yellow")
    if summary.headline.mean_png_damage is not None:
        say(f"The PNG files in {out / 'png'} do {number(summary.headline.mean_png_damage)} damage.")
    terminal.show_report(out)

"""`alma demo`, `alma audit` and `alma attack`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Context

from alma import demo as bundled
from alma.api.jobs import job_for
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.inputs import open_job
from alma.cli.terminal import say, working
from alma.errors import AlmaError
from alma.loading.goals import Question
from alma.loading.models import load
from alma.results import Summary, wording
from alma.results.wording import number
from alma.runs.audit import run_audit
from alma.runs.job import Labels
from alma.runs.options import takes
from alma.search.settings import Settings
from alma.search.workers import launched_workers
from alma.threats import Threat

FailAbove = Annotated[float | None, "Exit with 3 above this mean damage, or 4 if a check failed."]


@takes(o.Running, "device", "overwrite")
def demo(context: Context, out: o.Out = Path("alma-demo"), **options: Any) -> None:
    """Audit a small bundled VAE on bundled photographs. Needs no network.

    Example: alma demo --out alma-demo
    """
    model = load(bundled.MODEL).to(o.parse_device(options["device"]))
    labels = Labels("the demo VAE", "scikit-image’s photographs", o.command_line(context))
    job = job_for(model, bundled.crops(), "2/255,4/255,8/255", {"steps": 150})
    with working("Auditing") as progress:
        done = run_audit(replace(job, labels=labels), out, options["overwrite"], progress)
    _show(done.summary, out)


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
    fail_above: FailAbove = None,
    **options: Any,
) -> None:
    """Attack a model, check the verdict, and write a report.

    Example: alma audit model.py:make_model photos/ --size 64 --eps 8/255 --out run
    """
    if fail_above is not None and math.isnan(fail_above):
        raise AlmaError("--fail-above is NaN. Give the largest mean damage that you accept.")
    with launched_workers(o.parse_device(options["device"], shards=True)) as workers:
        job = open_job(context, workers, mixed_sizes=True)
        export = context.info_name == "attack" and job.samples.are_pictures
        with working("Attacking", workers.leads) as progress:
            done = run_audit(replace(job, export_png=export), out, options["overwrite"], progress)
    if not workers.leads:
        return
    if options["json"]:
        terminal.print_json(done.summary)
    else:
        _show(done.summary, out)
    if fail_above is not None:
        _gate(done.summary, fail_above)


ATTACK_HELP = """Audit a model, and also write the attacked pictures as PNG files within the budget.

Example: alma attack model.py:make_model photos/ --size 64 --eps 8/255 --out attacked
"""


def _gate(summary: Summary, most: float) -> None:
    for result in summary.results:
        if not result.mean_damage <= most:  # NaN is the worst damage, not none
            terminal.complain(
                f"the mean damage, {number(result.mean_damage)}, is above {most:g}.", "Failed: "
            )
            raise typer.Exit(terminal.Exit.TOO_MUCH_DAMAGE)
    if not summary.trusted:
        terminal.complain(
            "the verdict did not pass its own checks. The report says why.", "Failed: "
        )
        raise typer.Exit(terminal.Exit.UNTRUSTED)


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

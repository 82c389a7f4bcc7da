"""`alma demo`, `alma audit` and `alma attack`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Context, Option

from alma import demo as bundled
from alma.cli import options as o
from alma.cli.inputs import labels_of, open_inputs, settings_of
from alma.cli.terminal import (
    Exit,
    complain,
    print_summary,
    say,
    show_doubts,
    show_report,
    show_table,
    working,
)
from alma.errors import AlmaError
from alma.loading.models import load
from alma.results import Summary, wording
from alma.results.wording import number
from alma.runs import Audit, Job
from alma.runs.audit import work_on
from alma.runs.job import Labels
from alma.search import Settings
from alma.search.workers import launched_workers
from alma.threats.eps import parse_budgets

FailAbove = Annotated[
    float | None,
    Option(
        metavar="DAMAGE",
        help="Exit with 3 if a mean damage is above this, or 4 if the verdict failed its checks.",
    ),
]


def demo(
    context: Context,
    out: o.Out = Path("alma-demo"),
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Audit a small bundled VAE on bundled photographs. Needs no network.

    Example: alma demo --out alma-demo
    """
    model = load(bundled.MODEL).to(o.parse_device(device))
    labels = Labels("the demo VAE", "scikit-image’s photographs", o.command_line(context))
    job = Job(
        model, bundled.crops(), (2 / 255, 4 / 255, 8 / 255), Settings(steps=150), labels=labels
    )
    with working("Auditing") as progress:
        work_on(job, out, overwrite, progress)
    _show(Audit(out).summary, out)


def audit(
    context: Context,
    model: o.Model,
    data: o.Data,
    eps: o.Eps = None,
    out: o.Out = Path("run"),
    fail_above: FailAbove = None,
    json: o.Json = False,
    overwrite: o.Overwrite = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    batch_size: o.BatchSize = None,
    size: o.Size = None,
    channels: o.Channels = None,
    layout: o.Layout = None,
    limit: o.Limit = None,
    crops: o.Crops = None,
    skip_unreadable: o.Skip = False,
    weights: o.Weights = None,
    base: o.Base = None,
    value_range: o.ValueRange = None,
    mean: o.Mean = None,
    std: o.Std = None,
    latent: o.Latent = None,
    output: o.Output = None,
    option: o.ModelOption = None,
    norm: o.Norm = "linf",
    effort: o.Effort = "standard",
    steps: o.Steps = None,
    universal: o.Universal = False,
    objective: o.Objective = "auto",
    distance: o.Distance = "l2",
    optimizer: o.Optimizer = "sign",
    repairs: o.Repairs = True,
    encoder_only: o.EncoderOnly = False,
    weighting: o.Weighting = "kappa",
    precision: o.Precision = "auto",
    estimator: o.Estimator = "weight",
    kappa_cap: o.KappaCap = None,
) -> None:
    """Attack a model, check the verdict, and write a report.

    Example: alma audit model.py:make_model photos/ --size 64 --eps 8/255 --out run
    """
    if fail_above is not None and math.isnan(fail_above):
        raise AlmaError("--fail-above is NaN. Give the largest mean damage that you accept.")
    budgets, settings, place = (
        parse_budgets(eps or "8/255"),
        settings_of(context),
        o.parse_device(device, shards=True),
    )
    with launched_workers(place) as workers:
        wrapped, samples = open_inputs(context, place, workers.leads)
        export = context.info_name == "attack" and samples.are_pictures
        job = Job(
            wrapped, samples, budgets, settings, batch_size, export, labels_of(context), workers
        )
        with working("Attacking", workers.leads) as progress:
            work_on(job, out, overwrite, progress)
    if not workers.leads:
        return
    summary = Audit(out).summary
    if json:
        print_summary(out)
    else:
        _show(summary, out)
    if fail_above is not None:
        _gate(summary, fail_above)


ATTACK_HELP = """Audit a model, and also write the attacked pictures as PNG files within the budget.

Example: alma attack model.py:make_model photos/ --size 64 --eps 8/255 --out attacked
"""


def _gate(summary: Summary, most: float) -> None:
    for result in summary.results:
        if not result.mean_damage <= most:  # NaN is the worst damage, not none
            complain(
                f"the mean damage, {number(result.mean_damage)}, is above {most:g}.", "Failed: "
            )
            raise typer.Exit(Exit.TOO_MUCH_DAMAGE)
    if not summary.trusted:
        complain("the verdict did not pass its own checks. The report says why.", "Failed: ")
        raise typer.Exit(Exit.UNTRUSTED)


def _show(summary: Summary, out: Path) -> None:
    in_levels = wording.counts_in_levels(summary.origin, summary.pictures)
    say(wording.verdict(summary), "bold")
    rows = [
        [
            wording.budget(r.eps, in_levels),
            str(r.images),
            *map(number, (r.mean_damage, r.max_damage, r.mean_noise_damage, r.psnr)),
        ]
        for r in summary.results
    ]
    show_table(["eps", "inputs", "mean damage", "worst", "noise", "PSNR, dB"], rows)
    for blocker in summary.headline.blockers[:5]:
        say(f"{'Handled' if blocker.repaired else 'Not repaired'}: {blocker}.")
    show_doubts(wording.doubts(summary.results, in_levels))
    for warning in (*summary.warnings, *(n for n in summary.origin.data_notes if "left out" in n)):
        say(warning, "yellow")
    if summary.headline.mean_png_damage is not None:
        say(f"The PNG files in {out / 'png'} do {number(summary.headline.mean_png_damage)} damage.")
    show_report(out)

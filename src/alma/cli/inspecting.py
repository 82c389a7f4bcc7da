"""`alma conditioning` and `alma report`."""

import json as json_format
from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from alma.analysis.conditioning import profile
from alma.cli import options as o
from alma.cli.inputs import open_inputs
from alma.cli.terminal import say, show_table, working
from alma.model import traced
from alma.results import LayerConditioning, Spectrum
from alma.results.plain import to_plain
from alma.results.wording import number


def conditioning(
    context: Context,
    model: o.Model,
    data: o.Data,
    json: o.Json = False,
    device: o.Device = "auto",
    estimator: o.Estimator = "weight",
    kappa_cap: o.KappaCap = None,
    size: o.Size = None,
    channels: o.Channels = None,
    layout: o.Layout = None,
    limit: o.Limit = 4,
    weights: o.Weights = None,
    base: o.Base = None,
    value_range: o.ValueRange = None,
    mean: o.Mean = None,
    std: o.Std = None,
    latent: o.Latent = None,
    output: o.Output = None,
    option: o.ModelOption = None,
) -> None:
    """List each layer's singular values, condition number and ALMA weight.

    Example: alma conditioning model.py:make_model photos/ --size 64 --estimator jacobian
    """
    wrapped, samples = open_inputs(context, o.parse_device(device))
    with working("Measuring") as progress, traced(wrapped, samples.probe()) as tracer:
        found = profile(tracer, samples.take([0]), estimator, kappa_cap, progress)
    if json:
        print(json_format.dumps(to_plain(found), indent=2))
        return
    rows = [[x.name, x.kind, x.part, *_figures(x), number(x.weight)] for x in found.layers]
    for part, whole in (("encoder", found.encoder), ("decoder", found.decoder)):
        rows.append([f"whole {part}", "Jacobian", part, *(_figures(whole) if whole else "–––"), ""])
    show_table(["layer", "kind", "part", "σ max", "σ min", "κ", "weight"], rows, text_columns=3)
    say(f"Layers by the {found.estimator} estimator. ≥ marks an estimate that did not converge.")


def _figures(of: LayerConditioning | Spectrum) -> list[str]:
    return [
        number(of.sigma_max),
        number(of.sigma_min),
        ("" if of.exact else "≥ ") + number(of.kappa),
    ]


def report(run: Annotated[Path, Argument(help="The --out folder of an earlier command.")]) -> None:
    """Build a run's report again. Needs neither the model nor the data.

    Example: alma report run
    """
    from alma.report import write_report  # Matplotlib is slow to import

    say(f"Report: {write_report(run)}")

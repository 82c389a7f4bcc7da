"""`alma compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from alma.cli import options as o
from alma.cli.inputs import labels_of, open_inputs, settings_of
from alma.cli.terminal import print_summary, say, show_report, show_table, working
from alma.results import wording
from alma.results.wording import number
from alma.runs import Job
from alma.runs.comparison import Grid, run_comparison
from alma.search import paper_protocol
from alma.threats.eps import parse_budgets

_STEPS = {"standard": 100, "paper": paper_protocol.STEPS}


def compare(
    context: Context,
    model: o.Model,
    data: o.Data,
    eps: o.Eps = None,
    out: o.Out = Path("comparison"),
    objectives: Annotated[str, Option(help="auto is alma's own default attack.")] = ",".join(
        Grid.objectives
    ),
    distances: Annotated[str, Option(help="The ablation uses the first.")] = ",".join(
        Grid.distances
    ),
    modes: Annotated[str, Option(help="The kinds of perturbation.")] = ",".join(Grid.modes),
    protocol: Annotated[
        str, Option(help="standard, or paper for the authors' procedure.")
    ] = "standard",
    ablation: Annotated[bool, Option(help="Also run ALMA with uniform and random weights.")] = True,
    steps: Annotated[
        int | None, Option(help="Steps for each method.", show_default="100; paper: 3000")
    ] = None,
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
    effort: Annotated[
        str | None, Option(help="quick, standard or thorough, in place of --steps.")
    ] = None,
    optimizer: o.Optimizer = "sign",
    encoder_only: o.EncoderOnly = False,
    estimator: o.Estimator = "weight",
    kappa_cap: o.KappaCap = None,
) -> None:
    """Give every objective and distance the same steps, and make the paper's tables and figures.

    Example: alma compare model/ photos/ --eps 0.04,0.07 --out comparison
    """
    grid = Grid(_listed(objectives), _listed(distances), _listed(modes), protocol, ablation)
    budgets, settings = parse_budgets(eps or "8/255"), settings_of(context)
    if steps is None and effort is None:
        settings = replace(settings, steps=_STEPS[protocol])
    wrapped, samples = open_inputs(context, o.parse_device(device))
    job = Job(wrapped, samples, budgets, settings, batch_size, labels=labels_of(context))
    with working("Comparing") as progress:
        comparison = run_comparison(job, grid, out, overwrite, progress)
    if json:
        print_summary(out)
        return
    in_levels = wording.counts_in_levels(comparison.origin, comparison.pictures)
    say(wording.comparison_verdict(comparison), "bold")
    rows = [
        [
            c.mode,
            c.label,
            wording.budget(c.eps, in_levels),
            f"{number(c.mean_damage)} ± {number(c.std_damage)}",
        ]
        for c in comparison.results
        if c.eps == max(budgets)
    ]
    show_table(["attack", "method", "eps", "damage"], rows, text_columns=2)
    show_report(out)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.strip() for part in text.split(",")))

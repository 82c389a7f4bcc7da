"""`alma defend`."""

from pathlib import Path
from typing import Annotated

from torch import Tensor
from typer import Context, Option

from alma.cli import options as o
from alma.cli.inputs import labels_of, open_inputs
from alma.cli.terminal import print_summary, say, show_doubts, show_report, show_table, working
from alma.defence import Plan
from alma.defence.fitting import checked_perturbations
from alma.errors import AlmaError
from alma.results import DefenceSummary, wording
from alma.results.wording import number
from alma.runs import Job
from alma.runs.defence import run_defence
from alma.search import Settings
from alma.store import files as storage
from alma.store import run_store as runs
from alma.threats.eps import parse_number


def defend(
    context: Context,
    model: o.Model,
    data: o.Data,
    eps: Annotated[str, Option(help="The budget to defend against.")] = "8/255",
    out: o.Out = Path("defended"),
    method: Annotated[
        str, Option(help="fresh; paper, against fixed perturbations; or the hmc baseline.")
    ] = "fresh",
    place: Annotated[
        list[str] | None, Option(help="A layer to put a filter before.", show_default="by κ")
    ] = None,
    max_psnr_drop: Annotated[
        float, Option(help="The clean quality to give up, in dB.")
    ] = Plan.max_psnr_drop,
    perturbations: Annotated[
        Path | None, Option(help="For paper: a universal audit's perturbation file.")
    ] = None,
    steps: Annotated[int, Option(help="Training steps.")] = Plan.steps,
    effort: Annotated[
        str, Option(help="Of the report's attacks: quick, standard or thorough.")
    ] = "standard",
    norm: Annotated[str, Option(help="linf or l2.")] = "linf",
    json: o.Json = False,
    overwrite: o.Overwrite = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    size: o.Size = None,
    channels: o.Channels = None,
    layout: o.Layout = None,
    limit: o.Limit = None,
    crops: o.Crops = None,
    skip_unreadable: o.Skip = False,
    weights: o.Weights = None,
    value_range: o.ValueRange = None,
    mean: o.Mean = None,
    std: o.Std = None,
    latent: o.Latent = None,
    output: o.Output = None,
    option: o.ModelOption = None,
) -> None:
    """Train filters for a frozen model, and test them against a fresh attack.

    Example: alma defend model.py:make_model photos/ --size 64 --crops 4000 --out defended
    """
    plan = Plan(
        parse_number(eps), norm, method, tuple(place) if place else None, max_psnr_drop, steps, seed
    )
    settings = Settings(norm, effort=effort, seed=seed)
    wrapped, samples = open_inputs(context, o.parse_device(device))
    given = checked_perturbations(_read(perturbations) if perturbations else None, samples, plan)
    job = Job(wrapped, samples, (plan.eps,), settings, labels=labels_of(context))
    with working("Defending") as progress:
        run_defence(job, plan, given, out, overwrite, progress)
    if json:
        print_summary(out)
        return
    summary = runs.read_result(out / runs.SUMMARY_FILE, DefenceSummary)
    in_levels = wording.counts_in_levels(summary.origin, summary.pictures)
    say(wording.defence_verdict(summary), "bold")
    rows = [
        [
            r.name,
            wording.budget(r.eps, in_levels),
            number(r.before),
            number(r.after),
            wording.change(r.ratio.value),
        ]
        for r in (
            summary.fresh,
            *summary.other_attacks,
            summary.error_to_original,
            *summary.replayed,
        )
    ]
    show_table(["", "eps", "without", "with", "change"], rows)
    show_doubts(wording.doubts(summary.results, in_levels))
    show_report(out)


def _read(path: Path) -> Tensor:
    tensors = storage.read_tensors(path)
    if "perturbation" not in tensors:
        raise AlmaError(
            f"{path} holds no tensor named perturbation. "
            "Give perturbations/00-universal.safetensors from `alma audit --universal`."
        )
    return tensors["perturbation"]

"""`alma defend`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor
from typer import Context

from alma.cli import options as o
from alma.cli import terminal
from alma.cli.inputs import open_job
from alma.cli.terminal import say, working
from alma.defence.fitting import checked_perturbations
from alma.defence.plan import Plan
from alma.errors import AlmaError
from alma.results import wording
from alma.results.wording import number
from alma.runs.defence import run_defence
from alma.runs.options import pick, takes
from alma.search.settings import Settings
from alma.store import files
from alma.threats import Threat
from alma.threats.eps import parse_number


@takes(Settings, "effort", "seed")
@takes(Threat, "norm")
@o.on_model_and_data
@takes(Plan)
def defend(
    context: Context,
    model: o.Model,
    data: o.Data,
    eps: Annotated[str, "The budget to defend against."] = "8/255",
    out: o.Out = Path("defended"),
    place: Annotated[list[str] | None, "A layer to put a filter before, if not by κ."] = None,
    perturbations: Annotated[Path | None, "For paper: a universal perturbation's file."] = None,
    **options: Any,
) -> None:
    """Train filters for a frozen model, and test them against a fresh attack.

    Example: alma defend model.py:make_model photos/ --size 64 --crops 4000 --out defended
    """
    plan = pick(Plan, options, eps=parse_number(eps), places=tuple(place) if place else None)
    job, given = open_job(context, steps=None), None
    if perturbations:
        given = checked_perturbations(_read(perturbations), job.samples, plan)
        job = replace(job, samples=replace(job.samples, files=[*job.samples.files, perturbations]))
    with working("Defending") as progress:
        _, summary = run_defence(job, plan, given, out, options["overwrite"], progress)
    if options["json"]:
        terminal.print_json(summary)
        return
    say(wording.defence_verdict(summary), "bold")
    rows = []
    for r in (summary.fresh, *summary.other_attacks, summary.error_to_original, *summary.replayed):
        figures = number(r.before), number(r.after), wording.change(r.ratio.value)
        rows.append([r.name, wording.budget(summary, r.eps), *figures])
    terminal.show_table(["", "eps", "without", "with", "change"], rows)
    terminal.show_doubts(wording.doubts(summary))
    terminal.show_report(out)


def _read(path: Path) -> Tensor:
    tensors = files.read_tensors(path)
    if "perturbation" not in tensors:
        raise AlmaError(
            f"{path} holds no tensor named perturbation. "
            "Give perturbations/00-universal.safetensors from `alma audit --universal`."
        )
    return tensors["perturbation"]

"""`alma defend`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor
from typer import Context, Exit

from alma.api.jobs import require_one_budget
from alma.auditing.gate_wording import budget
from alma.auditing.rulings import OVER_THE_LIMIT
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.inputs import open_job
from alma.cli.terminal import say, working
from alma.data.data_options import parse_size
from alma.defence.defence_run import run_defence
from alma.defence.defence_summary import DefenceSummary
from alma.defence.making import checked_perturbations
from alma.defence.plan import LIMITS, Plan, Serving
from alma.errors import AlmaError
from alma.loading.named_goals import Question
from alma.option_groups import pick, takes
from alma.problem.threats.eps import parse_number
from alma.problem.threats.threat import Threat
from alma.report import defence_wording, wording
from alma.report.next_step import after_defence
from alma.search.settings import Settings
from alma.search.workers import launched_workers
from alma.tensor_files import read_tensors
from alma.text import number


@takes(Settings, "effort", "time", "seed")
@takes(Threat, *LIMITS)
@takes(Question)
@o.on_model_and_data
@takes(Serving)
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
    """Train filters or tune the model's own weights, and test that against a fresh attack.

    Example: alma defend model.py:make_model photos/ --size 64 --crops 4000 --method tune
    """
    require_one_budget(options)
    plan = pick(Plan, options, eps=parse_number(eps), places=tuple(place) if place else None)
    served = parse_size(options["serving_size"])
    with launched_workers(o.parse_device(options["device"], shards=True)) as workers:
        job, given = open_job(context, workers, steps=None, serving_size=served), None
        if perturbations:
            given = checked_perturbations(_read(perturbations), job.samples, plan)
            read = [*job.samples.files, perturbations]
            job = replace(job, samples=replace(job.samples, files=read))
        with working("Defending", workers.leads) as progress:
            _, summary = run_defence(job, plan, given, out, options["overwrite"], progress)
    if summary is not None and options["json"]:
        terminal.print_json(summary)
    elif summary is not None:
        _show(summary, out)
    if summary is not None and summary.costs_too_much:
        terminal.complain(defence_wording.over_the_limit(summary), "Failed: ")
        raise Exit(OVER_THE_LIMIT)


def _show(summary: DefenceSummary, out: Path) -> None:
    say(defence_wording.verdict(summary), "bold")
    for remedy in defence_wording.remedies(summary.headline):
        say(remedy, "yellow")
    if summary.floor is not None:
        say(defence_wording.floor(summary.headline))
    if costs := defence_wording.other_costs(summary.cost):
        say(f"With no attack: {'; '.join(f'{name} {share}' for name, share in costs)}.")
    goal, rows = summary.origin.goal, []
    errors = [summary.error_to_original] if goal.is_damage else []
    for r in (
        summary.fresh,
        *filter(None, [summary.served]),
        *summary.other_attacks,
        *errors,
        *summary.replayed,
    ):
        figures = number(r.before), number(r.after), wording.change(r.ratio.value)
        rows.append([r.name, budget(summary, r.eps), *figures])
    terminal.show_table([defence_wording.harm(goal), "eps", "without", "with", "change"], rows)
    terminal.show_doubts(wording.doubts(summary))
    terminal.show_next(after_defence(summary))
    terminal.show_report(out)


def _read(path: Path) -> Tensor:
    tensors = read_tensors(path)
    if "perturbation" not in tensors:
        raise AlmaError(
            f"{path} holds no tensor named perturbation. "
            "Give perturbations/00-universal.safetensors from `alma audit --universal`."
        )
    return tensors["perturbation"]

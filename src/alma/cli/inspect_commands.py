"""`alma conditioning` and `alma report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context

from alma.auditing.ranking import rank
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.inputs import open_job
from alma.cli.terminal import say, working
from alma.data import DataOptions
from alma.errors import AlmaError
from alma.option_groups import takes
from alma.paper.conditioning.measured import LayerConditioning, Spectrum
from alma.report.wording import LOWER_BOUND, doubts
from alma.search.settings import Settings
from alma.text import number


@takes(o.Running, "device", "json")
@takes(Settings, "estimator", "kappa_cap")
@takes(DataOptions)
@takes(o.Loading)
def conditioning(context: Context, model: o.Model, data: o.Data, **options: Any) -> None:
    """List each layer's singular values, condition number and ALMA weight.

    Example: alma conditioning model.py:make_model photos/ --size 64 --estimator jacobian
    """
    job = open_job(context, limit=options["limit"] or 4)
    with working("Measuring") as progress, job.traced() as tracer:
        found = job.conditioning(tracer, progress)
    if options["json"]:
        terminal.print_json(found)
        return
    rows = [[x.name, x.kind, x.part, *_figures(x), number(x.weight)] for x in found.layers]
    for part, whole in (("encoder", found.encoder), ("decoder", found.decoder)):
        rows.append([f"whole {part}", "Jacobian", part, *(_figures(whole) if whole else "–––"), ""])
    terminal.show_table(
        ["layer", "kind", "part", "σ max", "σ min", "κ", "weight"], rows, text_columns=3
    )
    say(f"Layers by the {found.estimator} estimator. ≥ marks an estimate that did not converge.")


def _figures(of: LayerConditioning | Spectrum) -> list[str]:
    return [
        number(of.sigma_max),
        number(of.sigma_min),
        ("" if of.exact else "≥ ") + number(of.kappa),
    ]


def report(
    context: Context,
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="The --out folders of earlier commands.")
    ],
    out: Annotated[Path | None, "For several runs: the page to write, if not ranking.html."] = None,
) -> None:
    """Build a run's report again, or rank several audits. Needs neither the model nor the data.

    Example: alma report run
    """
    from alma.report.pages import write_report  # Matplotlib is slow to import
    from alma.report.ranking_page import write_ranking

    if len(runs) == 1 and out is not None:
        raise AlmaError("One run's report is written in its own folder. Omit --out.")
    if len(runs) == 1:
        say(f"Report: {write_report(runs[0])}")
        return
    ranking, page = rank(runs), out or Path("ranking.html")
    write_ranking(ranking, o.command_line(context), page)
    say(ranking.verdict(), "bold")
    terminal.show_table(*ranking.table(), text_columns=3)
    for entry in ranking.entries:
        for doubt in doubts(entry.summary)[:1]:
            say(f"{entry.folder} is in doubt. {doubt}", "red")
    say(LOWER_BOUND, "dim")
    say(f"Report: {page}")

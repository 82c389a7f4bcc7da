"""`alma compare`."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Exit

from alma.auditing.gate_wording import budget
from alma.auditing.rulings import UNTRUSTED
from alma.cli import options as o
from alma.cli import terminal
from alma.cli.inputs import open_job
from alma.cli.terminal import say, working
from alma.loading.named_goals import Question
from alma.option_groups import pick, takes
from alma.paper.compare import authors_protocol
from alma.paper.compare.compare_run import Grid, run_comparison
from alma.paper.compare.comparison import Comparison
from alma.problem.threats.threat import Threat
from alma.report import wording
from alma.search.settings import Settings
from alma.text import number

_STEPS = {"standard": 100, "paper": authors_protocol.STEPS}


@takes(Settings, "optimizer", "encoder_only", "estimator", "kappa_cap", "seed", "batch_size")
@takes(Threat)
@takes(Question)
@o.on_model_and_data
@takes(Grid)
def compare(
    context: Context,
    model: o.Model,
    data: o.Data,
    eps: o.Eps = None,
    out: o.Out = Path("comparison"),
    steps: Annotated[int | None, "For each method: 100, or 3,000 with --protocol paper."] = None,
    effort: Annotated[str | None, "quick, standard or thorough, in place of --steps."] = None,
    **options: Any,
) -> None:
    """Give every objective and distance the same steps, and make the paper's tables and figures.

    Example: alma compare model/ photos/ --eps 0.04,0.07 --out comparison
    """
    lists = {name: _listed(options[name]) for name in ("objectives", "distances", "modes")}
    grid = pick(Grid, options, **lists)
    steps = _STEPS[grid.protocol] if steps is None and effort is None else steps
    job = open_job(context, steps=steps, effort=effort or Settings.effort)
    with working("Comparing") as progress:
        summary = run_comparison(job, grid, out, options["overwrite"], progress)
    if options["json"]:
        terminal.print_json(summary)
    else:
        _show(summary, max(job.budgets), out)
    if not any(math.isfinite(cell.mean_score) for cell in summary.results):
        terminal.complain("Nothing was measured: the outputs hold NaN or infinity.", "Failed: ")
        raise Exit(UNTRUSTED)


def _show(summary: Comparison, eps: float, out: Path) -> None:
    say(wording.comparison_verdict(summary), "bold")
    size = budget(summary, eps)
    cells = [cell for cell in summary.results if cell.eps == eps]
    goal = summary.origin.goal
    counts = goal.threshold is not None
    rows = []
    for mode in dict.fromkeys(cell.mode for cell in cells):
        own = [cell for cell in cells if cell.mode == mode]
        for cell in own:
            score = f"{number(cell.mean_score)} ± {number(cell.std_score)}"
            rows.append([mode, cell.label, size, score] + [str(cell.succeeded)] * counts)
        noise = number(own[0].mean_noise_score)
        rows.append([mode, wording.noise_label(summary), size, noise] + [""] * counts)
    figures = [goal.unit or goal.quantity] + ["succeeded"] * counts
    terminal.show_table(["attack", "method", "eps", *figures], rows, text_columns=2)
    terminal.show_report(out)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.strip() for part in text.split(",")))

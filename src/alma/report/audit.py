"""The page of an audit."""

from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from alma.report import cases, charts, crossings, layers, proof, signals
from alma.report.page import render
from alma.results import Summary, verdict
from alma.results.next_step import next_step
from alma.store import contents, files
from alma.store.run_store import RunStore
from alma.store.shards import Shards
from alma.store.summaries import completed

_MOST_LISTED_LAYERS = 1500


def audit_page(store: RunStore, summary: Summary) -> str:
    summary = completed(store, summary)
    result = summary.headline
    measured = summary.conditioning.layers if summary.conditioning.measured else ()
    scores, _ = Shards.at(store, result.eps).scores()
    examples = files.read_tensors(store.folder / contents.EXAMPLES_FILE)
    return render(
        "audit.html",
        summary,
        result=result,
        verdict=verdict,
        step=next_step(summary),
        unit=verdict.inputs(summary),
        most_drawn=crossings.MOST_OF_EACH_KIND,
        goal=summary.origin.goal,
        proof=proof.part(summary),
        **_charts(summary, scores),
        blamed=charts.embedded(layers.blame_per_layer(result.blame)) if result.blame else "",
        kappas=charts.embedded(layers.kappa_per_layer(measured)) if measured else "",
        worst_layers=sorted((x for x in measured if x.kappa > 1), key=lambda x: -x.kappa)[:5],
        layers=measured[:_MOST_LISTED_LAYERS],
        worst=[_case(summary, examples, row) for row in range(len(summary.worst))],
    )


def _case(summary: Summary, examples: dict[str, Tensor], row: int) -> dict[str, Any]:
    is_row = summary.columns and len(summary.input_shape) == 1
    return {
        "name": summary.worst_cases[row],
        "figures": verdict.of_case(summary, summary.worst[row]),
        "readings": signals.readings(examples, row, summary.columns) if is_row else [],
        "panels": [] if is_row else cases.panels(examples, row, summary.pictures, summary),
        "sounds": signals.sounds(examples, row, summary.sample_rate) if summary.sample_rate else [],
    }


def _charts(summary: Summary, scores: dict[str, Tensor]) -> dict[str, str]:
    if summary.origin.goal.threshold is None:
        curve, spread = _curve(summary), charts.spread(summary, scores)
    else:
        curve, spread = (
            crossings.count_against_eps(summary, scores),
            crossings.each(summary, scores),
        )
    return {"curve": charts.embedded(curve), "spread": charts.embedded(spread)}


def _curve(summary: Summary) -> Figure:
    points, clean = tuple(r.point for r in summary.results), summary.headline.mean_clean_score
    start: float | None = clean
    if len(points) == 1 and summary.headline.ladder:
        points = summary.headline.ladder
        whole = summary.headline.checked_images == summary.headline.images
        start = clean if whole or not clean else None  # the mean of other inputs than the ladder's
    lines = [
        charts.Line("attack", {p.eps: p.score for p in points}, charts.ATTACK),
        charts.Line("random noise", {p.eps: p.noise_score for p in points}, charts.NOISE, "s--"),
    ]
    return charts.against_eps(summary, lines, start)

"""The page of an audit."""

from typing import Any

from matplotlib.figure import Figure

from alma import drawing
from alma.auditing.store import contents
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summary import Summary
from alma.data.examples import Examples
from alma.problem.scores import Scores
from alma.report import (
    charts,
    incident_wording,
    layer_charts,
    proof_chart,
    second_model_wording,
    threshold_charts,
    verdict,
)
from alma.report.next_step import next_step
from alma.report.rendering import render
from alma.tensor_files import read_tensors

_MOST_LISTED_LAYERS = 1500


def inline_page(store: RunStore, summary: Summary) -> str:
    """Return the first screen and the worst case, for a notebook."""
    return render("inline.html", summary, **_first_screen(store, summary, cases=1))


def _first_screen(store: RunStore, summary: Summary, cases: int | None = None) -> dict[str, Any]:
    examples = Examples.from_named(read_tensors(store.folder / contents.EXAMPLES_FILE))
    return {
        "result": summary.headline,
        "verdict": verdict,
        "incident_wording": incident_wording,
        "second_model": second_model_wording.sentences(summary),
        "step": next_step(summary),
        "kind": summary.kind,
        "proof": proof_chart.part(summary),
        "worst": [_case(summary, examples, row) for row in range(len(summary.worst))[:cases]],
    }


def audit_page(store: RunStore, summary: Summary) -> str:
    result = summary.headline
    measured = summary.conditioning.layers if summary.conditioning.measured else ()
    scores = Shards.at(store, result.eps).scores()
    return render(
        "audit.html",
        summary,
        **_first_screen(store, summary),
        unit=summary.kind.noun,
        most_drawn=threshold_charts.MOST_OF_EACH_KIND,
        goal=summary.origin.goal,
        **_charts(summary, scores),
        blamed=drawing.embedded(layer_charts.blame_per_layer(result.blame)) if result.blame else "",
        kappas=drawing.embedded(layer_charts.kappa_per_layer(measured)) if measured else "",
        worst_layers=sorted((x for x in measured if x.kappa > 1), key=lambda x: -x.kappa)[:5],
        layers=measured[:_MOST_LISTED_LAYERS],
    )


def _case(summary: Summary, examples: Examples, row: int) -> dict[str, Any]:
    show = summary.kind.show_inputs if summary.origin.returns_score else summary.kind.show
    return {
        "name": summary.worst_cases[row],
        "figures": verdict.of_case(summary, summary.worst[row]),
        "shown": show(examples, row),
    }


def _charts(summary: Summary, scores: Scores) -> dict[str, str]:
    if summary.origin.goal.threshold is None:
        curve, spread = _curve(summary), charts.spread(summary, scores)
    else:
        curve, spread = (
            threshold_charts.count_against_eps(summary, scores),
            threshold_charts.each(summary, scores),
        )
    return {"curve": drawing.embedded(curve), "spread": drawing.embedded(spread)}


def _curve(summary: Summary) -> Figure:
    points, clean = tuple(r.point for r in summary.results), summary.headline.mean_clean_score
    start: float | None = clean
    if len(points) == 1 and summary.headline.ladder:
        points = summary.headline.ladder
        whole = summary.headline.checked_images == summary.headline.images
        start = clean if whole or not clean else None  # the mean of other inputs than the ladder's
    lines = [
        charts.Line("attack", {p.eps: p.score for p in points}, drawing.ATTACK),
        charts.Line("random noise", {p.eps: p.noise_score for p in points}, drawing.NOISE, "s--"),
    ]
    return charts.against_eps(summary, lines, start)

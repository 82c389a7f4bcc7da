"""The page of an audit."""

from matplotlib.figure import Figure

from alma.report import cases, charts
from alma.report.page import render
from alma.results import Summary
from alma.store import contents, files
from alma.store.run_store import RunStore
from alma.store.shards import Shards

_MOST_LISTED_LAYERS = 1500


def audit_page(store: RunStore, summary: Summary) -> str:
    scores, _ = Shards(store, summary.results.index(summary.headline)).scores()
    examples = files.read_tensors(store.folder / contents.EXAMPLES_FILE)
    shown, names = (
        examples.get("score", examples["damage"]).tolist(),
        enumerate(summary.worst_cases),
    )
    worst = [
        (name, shown[row], cases.panels(examples, row, summary.pictures)) for row, name in names
    ]
    unit = "images" if summary.pictures else "inputs"
    layers, goal = summary.conditioning.layers, summary.origin.goal
    spread = charts.spread(scores["score"], scores["noise_score"], goal.quantity, unit)
    return render(
        "audit.html",
        summary,
        result=summary.headline,
        unit=unit,
        goal=goal,
        curve=charts.embedded(_curve(summary)),
        spread=charts.embedded(spread),
        kappas=charts.embedded(charts.kappa_per_layer(layers)) if layers else "",
        worst_layers=sorted((x for x in layers if x.kappa > 1), key=lambda x: -x.kappa)[:5],
        layers=layers[:_MOST_LISTED_LAYERS],
        worst=worst,
    )


def _curve(summary: Summary) -> Figure:
    points = tuple(result.point for result in summary.results)
    if len(points) == 1:
        points = summary.headline.ladder or points
    lines = [
        charts.Line("attack", {p.eps: p.score for p in points}, charts.ATTACK),
        charts.Line("random noise", {p.eps: p.noise_score for p in points}, charts.NOISE, "s--"),
    ]
    return charts.against_eps(summary, lines, summary.headline.mean_clean_score)

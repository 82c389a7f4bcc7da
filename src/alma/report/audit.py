"""The page of an audit."""

from pathlib import Path

from matplotlib.figure import Figure

from alma.report import cases, charts
from alma.report.page import render
from alma.results import Summary, wording
from alma.store import files as storage
from alma.store import run_store as runs

_MOST_LISTED_LAYERS = 1500


def audit_page(folder: Path) -> str:
    summary = runs.read_result(folder / runs.SUMMARY_FILE, Summary)
    in_levels = wording.counts_in_levels(summary.origin, summary.pictures)
    scores, _ = runs.Shards(folder, summary.results.index(summary.headline)).scores()
    examples = storage.read_tensors(folder / runs.EXAMPLES_FILE)
    worst = [
        (name, float(examples["damage"][row]), cases.panels(examples, row, summary.pictures))
        for row, name in enumerate(summary.worst_cases)
    ]
    unit = "images" if summary.pictures else "inputs"
    layers = summary.conditioning.layers
    return render(
        "audit.html",
        summary=summary,
        origin=summary.origin,
        result=summary.headline,
        unit=unit,
        budget=lambda eps: wording.budget(eps, in_levels),
        doubts=wording.doubts(summary.results, in_levels),
        curve=charts.embedded(_curve(summary, in_levels)),
        spread=charts.embedded(charts.spread(scores["damage"], scores["noise_damage"], unit)),
        kappas=charts.embedded(charts.kappa_per_layer(layers)) if layers else "",
        worst_layers=sorted((x for x in layers if x.kappa > 1), key=lambda x: -x.kappa)[:5],
        layers=layers[:_MOST_LISTED_LAYERS],
        worst=worst,
    )


def _curve(summary: Summary, in_levels: bool) -> Figure:
    points = tuple(result.point for result in summary.results)
    if len(points) == 1:
        points = summary.headline.ladder or points
    lines = [
        charts.Line("attack", {p.eps: p.damage for p in points}, charts.ATTACK),
        charts.Line("random noise", {p.eps: p.noise_damage for p in points}, charts.NOISE, "s--"),
    ]
    return charts.damage_against_eps(lines, in_levels)

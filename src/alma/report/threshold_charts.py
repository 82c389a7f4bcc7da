"""Charts for a goal with a threshold. Their size does not grow with the number of inputs."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from alma import drawing
from alma.auditing.summary import Summary
from alma.problem.scores import Scores
from alma.report import charts, verdict
from alma.rows import evenly_spaced, marked
from alma.text import printable

MOST_OF_EACH_KIND = 600
_MOST_STEPS = 400


def count_against_eps(summary: Summary, scores: Scores) -> Figure:
    results, total = summary.results, summary.headline.candidates
    if scores.radius is not None:
        figure = _from_radii(summary, scores.radius)
    else:
        noise = {r.eps: r.by_noise for r in results if r.by_noise is not None}
        lines = [charts.Line("attack", {r.eps: r.succeeded or 0 for r in results}, drawing.ATTACK)]
        lines += [charts.Line("random noise", noise, drawing.NOISE, "s--")] if noise else []
        figure = charts.against_eps(summary, lines)
    axes, words = figure.axes[0], verdict.counted(summary)
    axes.axhline(total, color=drawing.INK, lw=1, ls=":", label=f"all {total:,}")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    outcome = summary.origin.goal.phrases.heading
    axes.set(ylabel=f"{words.candidates} {outcome}", ylim=(-0.03 * total, 1.08 * max(total, 1)))
    axes.legend(frameon=False, fontsize=9)
    return figure


def _from_radii(summary: Summary, radius: Tensor) -> Figure:
    radii = radius[radius.isfinite()].sort().values.numpy()
    ranks = np.unique(np.linspace(0, len(radii) - 1, min(len(radii), _MOST_STEPS)).astype(int))
    eps = summary.headline.eps
    end = eps if np.isfinite(eps) else 1.05 * radii.max(initial=1e-9)
    figure, axes = drawing.new_chart()
    sizes, counts = [0, *radii[ranks], end], [0, *(ranks + 1), len(radii)]
    axes.step(sizes, counts, where="post", color=drawing.ATTACK, label="attack")
    axes.set_xlabel("size of the change (eps)")
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return figure


def each(summary: Summary, scores: Scores) -> Figure:
    """Draw each input's score before and after the attack, against the threshold."""
    goal, before, after = summary.origin.goal, scores.clean_score, scores.score
    already = goal.met(before)
    crossed = goal.met(after) & ~already
    figure, axes = drawing.new_chart()
    dots: dict[str, Any] = {
        "ls": "",
        "marker": "o",
        "ms": 2.5 if len(before) > 60 else 4.5,
        "mew": 0,
    }

    def draw(rows: Tensor, values: Tensor, colour: str, label: str) -> None:
        if rows.any():
            shown = marked(rows)[evenly_spaced(int(rows.sum()), MOST_OF_EACH_KIND)]
            at = scores.index[shown] + 1
            axes.plot(at, values[shown], color=colour, label=label, rasterized=True, **dots)

    draw(already, before, "#cbd5e1", "not counted")
    draw(crossed, before, drawing.NOISE, "before")
    draw(~already & ~crossed, before, drawing.NOISE, "" if crossed.any() else "before")
    draw(~already & ~crossed, after, drawing.ENCODER, "after: held")
    draw(crossed, after, drawing.ATTACK, "after: crossed")
    axes.axhline(goal.threshold or 0, color=drawing.INK, lw=1, label="threshold")
    if goal.stops_at_threshold and min(before.min(), after.min()) > 0:
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel(f"{summary.kind.noun}, in order")
    axes.set_ylabel(printable(charts.axis_title(goal)), parse_math=False)
    figure.legend(frameon=False, fontsize=8.5, ncols=3, loc="outside upper right", markerscale=1.6)
    return figure

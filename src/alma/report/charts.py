"""The charts. They use no pyplot, so the caller's own figures and backend stay as they are."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from alma.report.page import data_uri
from alma.results import GoalWords, Summary, verdict
from alma.results.wording import Findings, budget, printable

ATTACK, NOISE, ENCODER, DECODER, INK = "#c2410c", "#64748b", "#1d4ed8", "#0f9488", "#1e293b"


@dataclass(frozen=True)
class Line:
    label: str
    points: Mapping[float, float]
    colour: str
    style: str = "o-"


def new_chart(width: float = 4.8, height: float = 3.3) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#94a3b8")
    axes.tick_params(color="#94a3b8", labelcolor=INK)
    axes.grid(axis="y", color="#e2e8f0")
    axes.set_axisbelow(True)
    return figure, axes


def encoded(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}.get(kind)
    with rc_context({"svg.hashsalt": "alma", "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables show names that the font lacks
        figure.savefig(content, format=kind, dpi=200, metadata=undated)
    return content.getvalue()


def embedded(figure: Figure) -> str:
    return data_uri(encoded(figure, "svg"), "svg+xml")


def against_eps(summary: Findings, lines: Sequence[Line], clean: float | None = 0.0) -> Figure:
    figure, axes = new_chart()
    origin = {} if clean is None else {0.0: clean}
    budgets = sorted({*origin, *(eps for line in lines for eps in line.points)})
    place = {eps: at if math.isinf(budgets[-1]) else eps for at, eps in enumerate(budgets)}
    for line in lines:
        sizes, values = zip(*sorted((origin | dict(line.points)).items()), strict=True)
        at = [place[eps] for eps in sizes]
        axes.plot(at, values, line.style, color=line.colour, label=line.label, markersize=5)
    ticks = budgets[:1]
    for eps in budgets:
        if place[eps] - place[ticks[-1]] >= 0.12 * (place[budgets[-1]] - place[budgets[0]]) > 0:
            ticks.append(eps)
    axes.set_xticks([place[eps] for eps in ticks], [budget(summary, eps) for eps in ticks])
    axes.set_xlabel("size of the change (eps)")
    axes.set_ylabel(f"mean {axis_title(summary.origin.goal)}", parse_math=False)
    axes.legend(frameon=False, fontsize=9)
    return figure


def axis_title(goal: GoalWords) -> str:
    return printable(f"{goal.quantity}, {goal.unit}" if goal.unit else goal.quantity)


def spread(summary: Summary, scores: Mapping[str, Tensor]) -> Figure:
    figure, axes = new_chart()
    named = {"noise_score": ("random noise", NOISE), "score": ("attack", ATTACK)}
    series = {name: scores[name][scores[name].isfinite()].numpy() for name in named}
    start = [] if summary.headline.mean_clean_score else [0]
    edges = np.histogram_bin_edges(np.concatenate([*series.values(), start]), 40)
    for name, (label, colour) in named.items():
        axes.stairs(
            np.histogram(series[name], edges)[0],
            edges,
            fill=True,
            color=colour,
            alpha=0.8,
            label=label,
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel(axis_title(summary.origin.goal), parse_math=False)
    axes.set_ylabel(verdict.inputs(summary))
    axes.legend(frameon=False, fontsize=9)
    return figure

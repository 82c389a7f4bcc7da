"""The charts. They use no pyplot, so the caller's own figures and backend stay as they are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from alma.auditing.gate_wording import Findings, budget
from alma.auditing.summary import Summary
from alma.drawing import ATTACK, NOISE, new_chart
from alma.problem.goals.words import GoalWords
from alma.problem.scores import Scores
from alma.text import printable


@dataclass(frozen=True)
class Line:
    label: str
    points: Mapping[float, float]
    colour: str
    style: str = "o-"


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


def spread(summary: Summary, scores: Scores) -> Figure:
    figure, axes = new_chart()
    named = [("random noise", NOISE, scores.noise_score), ("attack", ATTACK, scores.score)]
    series = [values[values.isfinite()].numpy() for _, _, values in named]
    start = [] if summary.headline.mean_clean_score else [0]
    edges = np.histogram_bin_edges(np.concatenate([*series, start]), 40)
    for (label, colour, _), values in zip(named, series, strict=True):
        axes.stairs(
            np.histogram(values, edges)[0],
            edges,
            fill=True,
            color=colour,
            alpha=0.8,
            label=label,
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel(axis_title(summary.origin.goal), parse_math=False)
    axes.set_ylabel(summary.kind.noun)
    axes.legend(frameon=False, fontsize=9)
    return figure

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
from alma.results import LayerConditioning
from alma.results.wording import Findings, budget, printable

ATTACK, NOISE, ENCODER, DECODER, INK = "#c2410c", "#64748b", "#1d4ed8", "#0f9488", "#1e293b"
_NAMED_LAYERS = 36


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
    for line in lines:
        sizes, damage = zip(*sorted((origin | dict(line.points)).items()), strict=True)
        axes.plot(sizes, damage, line.style, color=line.colour, label=line.label, markersize=5)
    budgets = sorted({*origin, *(eps for line in lines for eps in line.points)})
    ticks = budgets[:1]
    for eps in budgets:
        if eps - ticks[-1] >= 0.12 * (budgets[-1] - budgets[0]) > 0:
            ticks.append(eps)
    axes.set_xticks(ticks, [budget(summary, eps) for eps in ticks])
    axes.set(xlabel="size of the change (eps)", ylabel=f"mean {summary.origin.goal.quantity}")
    axes.legend(frameon=False, fontsize=9)
    return figure


def spread(damage: Tensor, noise: Tensor, quantity: str, unit: str) -> Figure:
    figure, axes = new_chart()
    series = [values[values.isfinite()].numpy() for values in (damage, noise)]
    edges = np.histogram_bin_edges(np.concatenate([*series, [0]]), 40)
    for values, colour, label in zip(
        series, (ATTACK, NOISE), ("attack", "random noise"), strict=True
    ):
        axes.hist(values, edges.tolist(), color=colour, alpha=0.85, label=label)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel=quantity, ylabel=unit)
    axes.legend(frameon=False, fontsize=9)
    return figure


def kappa_per_layer(layers: Sequence[LayerConditioning]) -> Figure:
    """Draw the layers that have a κ other than 1, in execution order."""
    shown = [layer for layer in layers if layer.kappa != 1] or list(layers)
    named = len(shown) <= _NAMED_LAYERS
    figure, axes = new_chart(5.4, 1.1 + 0.2 * len(shown) if named else 5)
    finite = [layer.kappa for layer in shown if math.isfinite(layer.kappa)]
    edge = 3 * max([3.0, *finite])
    for part, colour in (("encoder", ENCODER), ("decoder", DECODER)):
        rows = [row for row, layer in enumerate(shown) if layer.part == part]
        lengths = [min(shown[row].kappa, edge) - 1 for row in rows]
        axes.barh(
            rows, np.nan_to_num(lengths), 0.7 if named else 1, left=1, color=colour, label=part
        )
    for row, layer in enumerate(shown):
        if math.isinf(layer.kappa):
            axes.text(edge, row, " ∞", va="center", fontsize=9)
    if named:
        labels = [_shortened(printable(layer.name)) for layer in shown]
        axes.set_yticks(range(len(shown)), labels, fontsize=8.5, parse_math=False)
    else:
        axes.set_ylabel("layer, in order")
    axes.set(xscale="log", xlim=(1, edge * 1.5), ylim=(len(shown) - 0.4, -0.6))
    axes.set_xlabel("condition number κ")
    axes.grid(axis="y", visible=False)
    axes.grid(axis="x", color="#e2e8f0")
    figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside upper right")
    return figure


def _shortened(name: str) -> str:
    return name if len(name) <= 28 else "…" + name[-27:]

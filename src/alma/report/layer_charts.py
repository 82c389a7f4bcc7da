"""Charts with a bar for each layer."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from alma.blame.blame_results import Blame
from alma.drawing import ATTACK, DECODER, ENCODER, INK, new_chart
from alma.paper.conditioning.measured import LayerConditioning
from alma.text import printable

_NAMED_LAYERS = 36
_MOST_BLAMED = 14


def blame_per_layer(blame: Sequence[Blame]) -> Figure:
    """Draw the layers that are most to blame, in execution order."""
    shown = sorted(blame[:_MOST_BLAMED], key=lambda layer: layer.position)
    figure, axes = new_chart(5.4, 1.2 + 0.22 * len(shown))
    for confirmed, colour, label in (
        (True, ATTACK, "confirmed"),
        (False, "#cbd5e1", "not confirmed"),
    ):
        if rows := [row for row, layer in enumerate(shown) if layer.confirmed == confirmed]:
            lengths = np.nan_to_num([shown[row].gain - 1 for row in rows], posinf=0)
            axes.barh(rows, lengths, 0.7, left=1, color=colour, label=label)
    axes.axvline(1, color=INK, lw=1)
    axes.set_xlim(right=max(axes.get_xlim()[1], 2))  # or a gain of 1.05 would look alarming
    labels = [_shortened(printable(layer.label)) for layer in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=8.5, parse_math=False)
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel="gain: 1 passes the distortion on unchanged")
    axes.grid(axis="y", visible=False)
    axes.grid(axis="x", color="#e2e8f0")
    figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside upper right")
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

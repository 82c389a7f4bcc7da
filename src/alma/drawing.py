"""Charts and pictures to embed. With no pyplot, the caller's own figures stay as they are."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Panel:
    caption: str
    source: str
    of_output: bool = False


def data_uri(content: bytes, kind: str, medium: str = "image") -> str:
    return f"data:{medium}/{kind};base64,{base64.b64encode(content).decode()}"


ATTACK, NOISE, ENCODER, DECODER, INK = "#c2410c", "#64748b", "#1d4ed8", "#0f9488", "#1e293b"


def new_chart(width: float = 4.8, height: float = 3.3) -> "tuple[Figure, Axes]":
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, _styled(figure.add_subplot())


def stacked_charts(heights: Sequence[float]) -> "tuple[Figure, list[Axes]]":
    """Return wide charts, one below the other, that share their horizontal axis."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.6, 0.7 + sum(heights)), layout="constrained")
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
    return figure, [_styled(axes) for axes in grid[:, 0]]


def _styled(axes: "Axes") -> "Axes":
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#94a3b8")
    axes.tick_params(color="#94a3b8", labelcolor=INK)
    axes.grid(axis="y", color="#e2e8f0")
    axes.set_axisbelow(True)
    return axes


def encoded(figure: "Figure", kind: str) -> bytes:
    from matplotlib import rc_context

    content = io.BytesIO()
    undated = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}.get(kind)
    with rc_context({"svg.hashsalt": "alma", "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables show names that the font lacks
        figure.savefig(content, format=kind, dpi=200, metadata=undated)
    return content.getvalue()


def embedded(figure: "Figure") -> str:
    return data_uri(encoded(figure, "svg"), "svg+xml")

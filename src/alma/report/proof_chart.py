"""The part of an audit's page that shows what was broken, proved and left open."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from alma import drawing
from alma.auditing.gate_wording import budget
from alma.auditing.summary import Summary
from alma.report import proof_wording

_COLOURS = {"proved": drawing.DECODER, "open": "#cbd5e1", "broken": drawing.ATTACK}


def part(summary: Summary) -> dict[str, Any] | None:
    """Return what `proof.html` shows, if the audit proved anything or tried to."""
    if not summary.headline.shares:
        return None
    chart, table = drawing.embedded(shares_against_eps(summary)), proof_wording.table(summary)
    return {"sentence": proof_wording.sentence(summary), "chart": chart, "table": table}


def shares_against_eps(summary: Summary) -> Figure:
    results = sorted(summary.results, key=lambda result: result.eps)
    figure, axes = drawing.new_chart()
    places, below = range(len(results)), [0.0] * len(results)
    for name, colour in _COLOURS.items():
        shares = [getattr(result.shares, name) for result in results]
        axes.bar(places, shares, 0.6, below, color=colour, label=name)
        below = [low + share for low, share in zip(below, shares, strict=True)]
    axes.set_xticks(places, [budget(summary, result.eps) for result in results])
    axes.yaxis.set_major_formatter(PercentFormatter(1, symbol=" %"))
    axes.set(xlabel="size of the change (eps)", ylabel="share of the inputs")
    axes.set(xlim=(-0.7, len(results) - 0.3), ylim=(0, 1))
    figure.legend(frameon=False, fontsize=9, ncols=3, loc="outside upper right")
    return figure

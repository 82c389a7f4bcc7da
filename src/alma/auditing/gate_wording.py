"""The phrases of a gate's rulings, which reports use too."""

import math
from typing import Protocol

from alma.auditing.rulings import Change
from alma.auditing.summary import Origin, Summary
from alma.text import number, percent


class Findings(Protocol):
    """The summary of an audit, a comparison or a defence."""

    @property
    def pictures(self) -> bool: ...

    @property
    def origin(self) -> Origin: ...


def against_baseline(summary: Summary, change: Change) -> str:
    where = "With no attack" if change.eps is None else f"At {budget(summary, change.eps)}"
    before, now = (
        f"{figure_of(change, v)} {change.unit}".strip() for v in (change.before, change.now)
    )
    return f"{where}, the {change.figure} went from {before} to {now}: {how_much_worse(change)}"


def figure_of(change: Change, value: float) -> str:
    if change.figure.startswith("count"):
        return f"{value:,.0f}"
    alike = change.before != change.now and number(change.before) == number(change.now)
    return f"{value:.5g}" if alike else number(value)


def how_much_worse(change: Change) -> str:
    if not math.isfinite(change.worse):
        return "not comparable" if math.isnan(change.worse) else _way(change.worse)
    return f"{percent(abs(change.worse))} {_way(change.worse)}" if change.worse else "no change"


def _way(worse: float) -> str:
    return "worse" if worse > 0 else "better"


def budget(summary: Findings, eps: float) -> str:
    """Write a budget in grey levels, where it is a whole number of quarter levels."""
    quarters, in_levels = (
        eps * 255 * 4,
        summary.pictures and summary.origin.settings["norm"] == "linf",
    )
    if in_levels and 0.9 < quarters < math.inf and abs(quarters - round(quarters)) < 1e-4:
        return f"{round(quarters) / 4:g}/255"
    return f"{eps:.3g}" if eps < math.inf else "∞"


def too_little_explained(summary: Summary) -> str:
    return (
        f"The model explains {percent(max(summary.explained or 0, 0))} of its inputs’ variance, "
        "which is under a fifth. An output that shows so little has little to damage."
    )

"""Findings in plain words, for the terminal and the report alike."""

import math
import unicodedata

from alma.results.comparison import Comparison, Ratio
from alma.results.defence import DefenceSummary
from alma.results.gate import Change
from alma.results.summary import Summary

Findings = Summary | Comparison | DefenceSummary

LOWER_BOUND = (
    "Damage found is a lower bound, never a proof of robustness: a stronger attack may find more."
)
DOUBTED = "This figure cannot be trusted: the damage is probably understated."
CHECK_TITLES = {
    "finite": "The outputs are finite",
    "reconstructs": "The model reconstructs the data",
    "has_inputs": "There are inputs to attack",
    "gradient": "The attack has a working gradient",
    "beats_noise": "The attack beats random noise",
    "grows_with_eps": "Damage grows with eps",
    "gradient_free": "A gradient-free search does no better",
    "converged": "The attack had stopped improving",
    "default_attack": "The default attack does no better",
}


def printable(text: object) -> str:
    """Show control characters as escapes, so that a name cannot command a terminal or hide."""
    return "".join(
        ascii(c)[1:-1]
        if unicodedata.category(c) in ("Cc", "Cs") or "\u202a" <= c <= "\u202e"
        else c
        for c in str(text)
    )


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞"
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e7 or value == 0 else f"{value:#.3g}"


def apart(value: float, limit: float) -> str:
    """Write a figure with enough digits to tell it from its limit."""
    return number(value) if number(value) != number(limit) else f"{value:.7g}"


def percent(share: float) -> str:
    digits = 1 if 0 < abs(share) < 0.0995 or 0.995 <= share < 1 else 0
    return f"{100 * share:,.{digits}f} %" if math.isfinite(share) else number(share)


def against_baseline(summary: Summary, change: Change) -> str:
    where = "With no attack" if change.eps is None else f"At {budget(summary, change.eps)}"
    before, now = (f"{number(v)} {change.unit}".strip() for v in (change.before, change.now))
    return f"{where}, the {change.figure} went from {before} to {now}: {how_much_worse(change)}"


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
    return f"{eps:.3g}"


def verdict(summary: Summary) -> str:
    result, settings = summary.headline, summary.origin.settings
    size = budget(summary, result.eps)
    size = f"L2 length {size}" if settings["norm"] == "l2" else size
    change = f"one fixed change of {size}" if settings["universal"] else f"a change of {size}"
    goal, opening = summary.origin.goal, change[0].upper() + change[1:]
    if result.non_finite:
        return (
            f"With {change}, the model returns NaN or infinity for {result.non_finite} of "
            f"{result.images} inputs."
        )
    if result.eps == 0:
        return "A change of 0 moves nothing. Give a larger eps for a verdict."
    if result.succeeded is not None:
        return f"{opening} takes {result.succeeded} of {result.candidates} past the threshold."
    if goal.name != "damage":
        clean, attacked = (
            f"{number(v)} {goal.unit}".strip() for v in (result.mean_clean_score, result.mean_score)
        )
        return f"{opening} takes the mean {goal.quantity} from {clean} to {attacked}."
    if result.mean_damage == 0:
        return f"The attack did not find {change} that moves the output."
    if not math.isfinite(result.times_noise):
        return (
            f"{opening} moves the output by {number(result.mean_damage)}; random noise by nothing."
        )
    ratio = f"{result.times_noise:.0f}" if result.times_noise >= 10 else f"{result.times_noise:.1f}"
    return f"{opening} moves the output {ratio} times as far as random noise does."


def doubts(summary: Summary | DefenceSummary) -> list[str]:
    """Say why the figures cannot be trusted, once for each reason."""
    reasons: dict[str, list[str]] = {}
    for result in summary.results:
        for check in result.checks:
            if not check.passed:
                reasons.setdefault(check.detail, []).append(budget(summary, result.eps))
    if len(summary.results) == 1:
        return list(reasons)
    return [f"At {', '.join(sizes)}: {detail}" for detail, sizes in reasons.items()]


def change(ratio: float) -> str:
    """Write a ratio as a signed percentage."""
    return f"{100 * (ratio - 1):+.1f} %".replace("-", "−") if math.isfinite(ratio) else "–"


def interval(ratio: Ratio) -> str:
    return f"{change(ratio.low)} to {change(ratio.high)}"


def comparison_verdict(comparison: Comparison) -> str:
    if not comparison.gains or comparison.origin.goal.name != "damage":
        best = max(comparison.results, key=lambda cell: (cell.eps, cell.mean_gain))
        return f"Of the methods compared, {best.label} does the most damage."
    gain = max(comparison.gains, key=lambda gain: gain.alma.eps)
    size = budget(comparison, gain.alma.eps)
    setting = f"In {gain.alma.mode} attacks at {size}"
    if not (gain.ratio.low > 1 or gain.ratio.high < 1):
        return f"{setting}, ALMA and the best baseline cannot be told apart."
    share = f"{100 * abs(gain.ratio.value - 1):.1f} % {'more' if gain.ratio.value > 1 else 'less'}"
    return f"{setting}, ALMA does {share} damage than the best baseline."

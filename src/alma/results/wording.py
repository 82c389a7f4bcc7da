"""Findings in plain words, for the terminal and the report alike."""

import math
import unicodedata

from alma.results.comparison import Comparison, Ratio
from alma.results.defence import DefenceSummary
from alma.results.gate import Change
from alma.results.summary import Summary

Findings = Summary | Comparison | DefenceSummary

LOWER_BOUND = "What an attack finds is a lower bound, never a proof: a stronger attack may do more."
SOUND = "Our measurement passed its own checks. They test the attack, and do not grade the model."
DOUBTED = "This measurement cannot be trusted: the harm is probably understated."
OWN_ARGUMENTS = "Each input was given its own row of"
"""Opens the note on a conditional model, whose inputs cannot be cut into crops."""
CHECK_TITLES = {
    "finite": "The outputs could be measured",
    "reconstructs": "The outputs follow the inputs",
    "has_inputs": "There are inputs to attack",
    "independent": "Each input is handled by itself",
    "gradient": "The attack has a working gradient",
    "switches": "The attack looked across the switches",
    "beats_noise": "The attack beats random noise",
    "grows_with_eps": "A larger eps does more",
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
    """Write a share, so that a few never read as none, nor nearly all as all."""
    if not math.isfinite(share):
        return number(share)
    digits = 1 if 0 < abs(share) < 0.0995 or 0.995 <= share < 1 else 0
    while 0 < abs(share) < 1 and abs(round(100 * share, digits)) in (0, 100) and digits < 6:
        digits += 1
    return f"{100 * share:,.{digits}f} %"


def against_baseline(summary: Summary, change: Change) -> str:
    where = "With no attack" if change.eps is None else f"At {budget(summary, change.eps)}"
    before, now = (
        f"{figure_of(change, v)} {change.unit}".strip() for v in (change.before, change.now)
    )
    return f"{where}, the {change.figure} went from {before} to {now}: {how_much_worse(change)}"


def baseline_in_brief(summary: Summary) -> list[str]:
    """Give the least favourable change under attack, and then that with no attack."""
    changes = summary.baseline.changes if summary.baseline else ()
    kinds = ([c for c in changes if (c.eps is None) == clean] for clean in (False, True))
    shown = (max(kind, key=lambda change: change.worse) for kind in kinds if kind)
    return [
        against_baseline(summary, c) + (", within chance." if c.low < 0 < c.high else ".")
        for c in shown
    ]


def figure_of(change: Change, value: float) -> str:
    if change.figure.startswith("count"):
        return f"{value:,.0f}"
    alike = change.before != change.now and number(change.before) == number(change.now)
    return f"{value:.5g}" if alike else number(value)


def how_much_worse(change: Change) -> str:
    if not math.isfinite(change.worse):
        return "not comparable" if math.isnan(change.worse) else _way(change.worse)
    return f"{percent(abs(change.worse))} {_way(change.worse)}" if change.worse else "no change"


def its_interval(change: Change) -> str:
    """Write the interval in the direction that the change has."""
    if not math.isfinite(change.low + change.high) or change.low == change.high:
        return ""
    ends = sorted(end if change.worse >= 0 else -end for end in (change.low, change.high))
    return " (95 % interval {} to {})".format(*(percent(end).replace("-", "−") for end in ends))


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


def doubts(summary: Summary | DefenceSummary) -> list[str]:
    """Say why the figures cannot be trusted, once for each reason."""
    reasons: dict[str, list[str]] = {}
    for result in summary.results:
        for check in result.checks:
            if not check.passed:
                reasons.setdefault(check.detail, []).append(budget(summary, result.eps))
    said = [
        detail if len(sizes) == len(summary.results) else f"At {', '.join(sizes)}: {detail}"
        for detail, sizes in reasons.items()
    ]
    if isinstance(summary, Summary) and summary.unfinished and not said:
        said.append("The run was stopped before it was finished.")
    if isinstance(summary, Summary) and summary.explains_too_little:
        said.append(too_little_explained(summary))
    return said


def too_little_explained(summary: Summary) -> str:
    return (
        f"The model explains {percent(max(summary.explained or 0, 0))} of its inputs’ variance, "
        "which is under a fifth. An output that shows so little has little to damage."
    )


def warnings(summary: Summary) -> list[str]:
    left_out = (note for note in summary.origin.data_notes if "left out" in note)
    return [*summary.warnings, *left_out, *filter(None, [summary.proof_refusal])]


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

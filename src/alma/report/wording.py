"""Findings in plain words, for the terminal and the report alike."""

import math

from alma.auditing.gate_wording import against_baseline, budget, too_little_explained
from alma.auditing.intervals import Ratio
from alma.auditing.rulings import Change
from alma.auditing.summary import Summary
from alma.defence.defence_summary import DefenceSummary
from alma.paper.compare.comparison import Comparison
from alma.text import percent

LOWER_BOUND = "What an attack finds is a lower bound, never a proof: a stronger attack may do more."
SOUND = "Our measurement passed its own checks. They test the attack, and do not grade the model."
DOUBTED = "This measurement cannot be trusted: the harm is probably understated."
REPLAYED = "This is a replay: nothing was searched, so the model’s own worst case may be far worse."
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


def baseline_in_brief(summary: Summary) -> list[str]:
    """Give the least favourable change under attack, and then that with no attack."""
    changes = summary.baseline.changes if summary.baseline else ()
    kinds = ([c for c in changes if (c.eps is None) == clean] for clean in (False, True))
    shown = (max(kind, key=lambda change: change.worse) for kind in kinds if kind)
    return [
        against_baseline(summary, c) + (", within chance." if c.low < 0 < c.high else ".")
        for c in shown
    ]


def other_run(summary: Summary) -> str:
    return "the run that was replayed" if summary.is_replay else "the baseline"


def its_interval(change: Change) -> str:
    """Write the interval in the direction that the change has."""
    if not math.isfinite(change.low + change.high) or change.low == change.high:
        return ""
    ends = sorted(end if change.worse >= 0 else -end for end in (change.low, change.high))
    return " (95 % interval {} to {})".format(*(percent(end).replace("-", "−") for end in ends))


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


def warnings(summary: Summary) -> list[str]:
    others = _weaker_attacker(summary), summary.proof_refusal
    return [*summary.warnings, *summary.origin.losses, *filter(None, others)]


def _weaker_attacker(summary: Summary) -> str:
    result = summary.headline
    if result.queries is None:
        return ""
    each = f"{round(result.queries / max(result.candidates, 1)):,} for each input on average"
    each = "" if summary.origin.settings["universal"] else f", {each}"
    return (
        f"The model was searched by queries alone: {result.queries:,} in all{each}, with "
        f"{result.query_budget:,} allowed for each. This is a weaker attacker than one who has the "
        "model’s weights and gradients."
    )


def change(ratio: float) -> str:
    """Write a ratio as a signed percentage."""
    return f"{100 * (ratio - 1):+.1f} %".replace("-", "−") if math.isfinite(ratio) else "–"


def interval(ratio: Ratio) -> str:
    return f"{change(ratio.low)} to {change(ratio.high)}"


def noise_label(comparison: Comparison) -> str:
    return "random signs" if comparison.protocol == "paper" else "random noise"


def comparison_verdict(comparison: Comparison) -> str:
    if not comparison.gains or not comparison.origin.goal.is_damage:
        best = max(comparison.results, key=lambda cell: (cell.eps, cell.mean_gain))
        return f"Of the methods compared, {best.label} does the most damage."
    gain = max(comparison.gains, key=lambda gain: gain.alma.eps)
    size = budget(comparison, gain.alma.eps)
    setting = f"In {gain.alma.mode} attacks at {size}"
    if not (gain.ratio.low > 1 or gain.ratio.high < 1):
        return f"{setting}, ALMA and the best baseline cannot be told apart."
    share = f"{100 * abs(gain.ratio.value - 1):.1f} % {'more' if gain.ratio.value > 1 else 'less'}"
    return f"{setting}, ALMA does {share} damage than the best baseline."

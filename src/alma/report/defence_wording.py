"""What a defence did, in plain words, for the terminal, the report and Python's warnings."""

import math
from dataclasses import replace

from alma.auditing.gate_wording import budget
from alma.defence.defence_summary import CleanCost, DefenceSummary, Headline
from alma.problem.goals.words import GoalWords
from alma.text import number, percent

_SHARES = {
    "rate_rise": "change in bit rate",
    "latent_drift": "latents moved by",
    "latent_shift": "their mean moved by",
    "latent_spread": "their spread changed by",
    "tokens_changed": "tokens changed",
    "new_alarms": "quiet inputs that now raise an alarm",
    "lost_alarms": "change in the number of alarms",
    "false_alarms": "false alarms in normal running",
    "false_alarms_before": "the same without the defence",
    "lost_incidents": "incidents no longer caught",
}
_LIMITS = {
    "psnr_drop": "clean quality (--max-psnr-drop)",
    "rate_rise": "the bit rate (--max-rate-rise)",
    "latent_drift": "the latents (--max-latent-drift)",
    "latent_shift": "the latents' mean (--max-latent-change)",
    "latent_spread": "the latents' spread (--max-latent-change)",
}


def harm(goal: GoalWords) -> str:
    """Name what the rows of a summary measure."""
    return goal.say(goal.phrases.harm)


def verdict(summary: DefenceSummary) -> str:
    headline, goal, size = summary.headline, summary.origin.goal, budget(summary, summary.fresh.eps)
    if not math.isfinite(headline.removed):
        return f"The defence cannot be judged: the {harm(goal)} at {size} is zero or not finite."
    share = f"{_percent(abs(headline.removed))} {'less' if headline.removed > 0 else 'more'}"
    shares = {"before": percent(headline.before), "after": percent(headline.after)}
    phrase = goal.phrases.despite_defence
    effect = goal.say(phrase, eps=size, harm=harm(goal), less_or_more=share, **shares)
    if (served := summary.served) and math.isfinite(change := served.ratio.value - 1):
        effect += f" ({_percent(abs(change))} {'less' if change < 0 else 'more'} as it is served)"
    if not summary.helps:
        flat = headline.removed > 0 and summary.error_to_original.ratio.value >= 1
        aside = ", but ends no nearer the original" if flat and goal.is_damage else ""
        return f"The defence does not help: {effect}{aside}."
    opening = "The defence gains little:" if headline.gained_little else "With the defence,"
    opening = "The defence is nearly undone:" if headline.nearly_undone else opening
    return f"{opening} {effect}, {_price(summary)}."


def _price(summary: DefenceSummary) -> str:
    if summary.cost is not None and summary.cost.new_alarms is not None:
        return f"and {percent(summary.cost.new_alarms)} of the quiet inputs now raise an alarm"
    if summary.cost is not None and summary.cost.false_alarms is not None:
        now, before = summary.cost.false_alarms, summary.cost.false_alarms_before or 0
        return f"and false alarms go from {percent(before)} of normal running to {percent(now)}"
    lost = summary.psnr_drop
    return f"for {lost:.2f} dB of clean quality" if lost > 0 else "at no loss of clean quality"


def over_the_limit(summary: DefenceSummary) -> str:
    return (
        f"The defence costs {summary.psnr_drop:.2f} dB of clean quality, which is over the "
        f"{summary.max_psnr_drop:g} dB that you allowed. Make it again, with --overwrite."
    )


def floor(headline: Headline) -> str:
    said = "A faithful model must follow a change of brightness, so the floor is "
    said += f"{number(headline.floor)}."
    if (share := headline.removed_above_floor) is None:
        return f"{said} This model was at or below it without the defence."
    return f"{said} The defence removes {_percent(max(share, 0))} of the damage above it."


def other_costs(cost: CleanCost | None) -> list[tuple[str, str]]:
    if cost is not None and cost.lost_alarms:
        cost = replace(cost, lost_alarms=-cost.lost_alarms)
    shares = ((words, getattr(cost, name, None)) for name, words in _SHARES.items())
    return [(words, f"{100 * share:.1f} %") for words, share in shares if share is not None]


def shortfall(headline: Headline) -> str:
    if headline.before == 0:
        return "The defence cannot be judged: even without it, the held-out inputs came to no harm."
    return (
        f"The defence gains little: it takes the harm of a fresh attack from "
        f"{number(headline.before)} to {number(headline.after)}."
        if headline.gained_little
        else "The defence is nearly undone."
    )


def remedies(headline: Headline) -> list[str]:
    """Say what to do if little was gained, or little of the defence could be kept."""
    tuned, cost, found = headline.method == "tune", headline.cost, []
    weakened = {"tune": "change of weights was", "hmc": "purification was"}.get(headline.method)
    if cost is not None and headline.nearly_undone:
        kept = _LIMITS.get(cost.limited_by or "", "the alarms (--max-changed-alarms)")
        found.append(
            f"The {weakened or 'filters were'} weakened to "
            f"{_percent(cost.strength)} to keep {kept}. Give more data, or allow more."
        )
    if headline.before == 0:
        found.append("Give more data, or a larger eps.")
    elif headline.gained_little or headline.nearly_undone:
        other = "filters (--method fresh)" if tuned else "tuning (--method tune)"
        if tuned and headline.train != "all":
            other += ", or --train all"
        found.append(f"Try {other}.")
    return found


def _percent(share: float) -> str:
    return f"{100 * share:.0f} %"

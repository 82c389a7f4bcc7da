"""An audit's first screen in words: what was found, in the goal's own unit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from alma.auditing.gate_wording import budget
from alma.auditing.summary import BudgetResult, Case, Summary
from alma.text import number, percent


class Figure(NamedTuple):
    value: str
    meaning: str


class Counted(NamedTuple):
    """How to speak of the inputs that may cross a threshold."""

    candidates: str
    outcome: str
    already: str


def counted(summary: Summary) -> Counted:
    goal, noun = summary.origin.goal, summary.kind.noun
    limit = (
        percent(goal.threshold or 0) if goal.is_share else f"{goal.threshold or 0:g} {goal.unit}"
    )
    phrases = goal.phrases.candidates, goal.phrases.outcome, goal.phrases.already
    return Counted(*(goal.say(phrase, noun=noun, limit=limit.strip()) for phrase in phrases))


def score(summary: Summary, value: float, unit: bool = True) -> str:
    goal = summary.origin.goal
    if goal.is_share:
        return percent(value)
    return f"{number(value)} {goal.unit if unit else ''}".strip()


def _change(summary: Summary) -> str:
    settings, eps = summary.origin.settings, summary.headline.eps
    one = "one fixed change" if settings["universal"] else "a change"
    if math.isinf(eps):
        return f"{one} within the bounds"
    unit = " standard deviations" * _is_scaled(summary)
    size = f"{one} of {'L2 length ' * (settings['norm'] == 'l2')}{budget(summary, eps)}{unit}"
    if not settings.get("category"):
        return size
    return f"swaps of category and {size}" if eps else "swaps of category alone"


def _is_scaled(summary: Summary) -> bool:
    return any(column.std != 1 for column in summary.columns)


def sentence(summary: Summary) -> str:
    said = _sentence(summary, summary.headline, _change(summary))
    if summary.is_replay:
        return f"Replayed: {said}"
    return f"Unfinished: so far, {said}" if summary.unfinished else said[0].upper() + said[1:]


def _sentence(summary: Summary, result: BudgetResult, change: str) -> str:
    goal = summary.origin.goal
    if result.non_finite:
        share = f"{result.non_finite:,} of {result.images:,} {summary.kind.noun}"
        return f"with {change}, the model returns NaN or infinity for {share}."
    if summary.explains_too_little:  # whose small damage would read as good news
        return (
            f"even with no attack, the model reconstructs at only {number(summary.clean_psnr)} dB."
        )
    if summary.is_unattacked:
        if summary.clean_psnr is not None:
            return f"with no attack, the model reconstructs at {number(summary.clean_psnr)} dB."
        return "a change of 0 moves nothing. Give a larger eps for a verdict."
    if result.succeeded is not None:
        return _count(summary, result, change)
    if not goal.is_damage:
        # A unit of several words is given only once.
        clean = score(summary, result.mean_clean_score, unit=" " not in goal.unit)
        attacked = score(summary, result.mean_score)
        return goal.say(goal.phrases.verdict, change=change, clean=clean, attacked=attacked)
    if result.mean_damage == 0:
        return f"the attack did not find {change} that moves the output."
    before, after = summary.clean_psnr, result.attacked_psnr
    if before is not None and after is not None and after < before < math.inf:
        return f"{change} takes the output from {before:.1f} dB to {after:.1f} dB."
    return (
        f"{change} moves the output by {number(result.mean_damage)}, which is "
        f"{number(result.mean_amplification)} times as far as the input moved."
    )


def _count(summary: Summary, result: BudgetResult, change: str) -> str:
    words, count = counted(summary), f"{result.succeeded:,} of {result.candidates:,}"
    if not result.candidates:
        return f"nothing was tested: all {result.images:,} {summary.kind.noun} {words.already}."
    if not result.succeeded:  # which does not show that none can be
        search = "" if summary.is_replay else ", in our search"
        return f"{count} {words.candidates} were {words.outcome} by {change}{search}."
    said = f"{count} {words.candidates} can be {words.outcome} by {change}"
    if result.win_rate is not None:
        said += f", with a probability of {percent(result.win_rate)} in each pass"
    return f"{said}."


def meaning(summary: Summary) -> str:
    """Say what was allowed, and what the verdict's unit is."""
    result, settings, noun = summary.headline, summary.origin.settings, summary.kind.noun
    said = [f"We searched for the worst change to each of {result.candidates:,} {noun}."]
    if settings["universal"]:
        said = [f"We fitted one change to some {noun}, and tried it on {result.images:,} others."]
    if summary.is_replay:
        said = [f"We tried another run’s changes on {result.candidates:,} {noun}."]
    size = f"{budget(summary, result.eps)}, the budget called eps"
    if _is_scaled(summary):
        size += ", in units of each column’s std"
    if settings["norm"] == "l2" and result.eps < math.inf:
        said.append(f"Its L2 length is at most {size}.")
    elif result.eps < math.inf:
        scaled = "" if settings.get("tolerance") is None else "its tolerance times "
        said.append(f"No {summary.kind.value} moves by more than {scaled}{size}.")
    if summary.series and summary.series.window:
        said.append(f"Windows of {summary.series.window} rows slide by {summary.series.stride}.")
    if settings.get("max_changed"):
        said.append(f"At most {settings['max_changed']} {summary.kind.column} change.")
    if settings.get("only") is not None:
        said.append("Some values may move only one way.")
    if settings.get("category"):
        said.append("A category may swap its member, whatever the eps.")
    if settings.get("constraints"):
        said.append("Every row keeps the constraints, or breaks them no more than it did.")
    if through := settings.get("through"):
        steps = ", ".join(map(str, through)) if isinstance(through, list) else through
        said.append(f"Each input then passes through {steps}.")
    said.append(_unit(summary))
    if summary.origin.goal.is_damage and summary.trusted and result.eps and not result.amplifies:
        said.append("The model did not amplify these changes.")
    return " ".join(said)


def _unit(summary: Summary) -> str:
    goal = summary.origin.goal
    said = goal.say(goal.phrases.meaning)
    if goal.is_damage and summary.clean_psnr is not None:
        return f"dB is PSNR against the original: lower is worse. {said}"
    return said


def figures(summary: Summary) -> list[Figure]:
    """Return the few figures that stand beside the verdict."""
    result = summary.headline
    if summary.is_unattacked or result.non_finite or not result.candidates:
        return list(_clean_quality(summary))
    own = _of_a_mean(summary, result) if result.succeeded is None else _of_a_count(summary, result)
    return [*own, *_clean_quality(summary)][:4]


def _of_a_mean(summary: Summary, result: BudgetResult) -> Iterator[Figure]:
    goal = summary.origin.goal
    yield _worst_case(summary)
    yield from _amplification(summary)
    noise = score(summary, result.mean_noise_score, False)
    if goal.is_damage:
        yield Figure(number(result.mean_damage), f"mean damage; random noise does {noise}")
    else:
        yield Figure(noise, f"{goal.label} under random noise of the same size")
    if result.mean_ssim_to_original is not None:
        clean = number(result.mean_clean_ssim)
        said = f"SSIM under attack, from {clean}"
        if result.mean_ms_ssim is not None and math.isfinite(result.mean_ms_ssim):
            said += (
                f"; MS-SSIM {number(result.mean_ms_ssim)}, from {number(result.mean_clean_ms_ssim)}"
            )
        yield Figure(number(result.mean_ssim_to_original), said)


def _of_a_count(summary: Summary, result: BudgetResult) -> Iterator[Figure]:
    words = counted(summary)
    outcome = summary.origin.goal.phrases.short_outcome
    by_noise = percent(result.by_noise / result.candidates) if result.by_noise else "none"
    noise = "" if result.by_noise is None else f"; by random noise, {by_noise}"
    share = percent((result.succeeded or 0) / result.candidates)
    yield Figure(share, f"of the {words.candidates} {outcome}{noise}")
    if result.least_radius is not None:
        half = f"half of those {outcome} need at most {number(result.median_radius)}"
        yield Figure(number(result.least_radius), f"least eps that sufficed; {half}")
    else:
        yield _worst_case(summary)
    if result.columns and result.succeeded:
        yield Figure(result.columns[0].name, "the column that the attacks rely on most")
    if result.already:
        yield Figure(
            f"{result.already:,}", f"other {summary.kind.noun} {words.already}: not counted"
        )
    yield from _amplification(summary)


def _worst_case(summary: Summary) -> Figure:
    goal, worst = summary.origin.goal, summary.worst[0]
    if goal.is_damage and worst.psnr is not None and summary.headline.succeeded is None:
        fall = f"{number(worst.clean_psnr)} → {number(worst.psnr)} dB"
        return Figure(fall, "worst case: the output that moved most")
    if worst.answer:
        return Figure(
            worst.answer.partition(",")[0], f"in the worst case, for {worst.clean_answer}"
        )
    if goal.is_damage or goal.is_share:
        return Figure(score(summary, worst.score), f"{goal.label} in the worst case")
    move = f"{number(worst.clean_score)} → {number(worst.score)}"
    return Figure(move, f"{goal.label} in the worst case, where it moved most")


def _amplification(summary: Summary) -> Iterator[Figure]:
    meaning = "amplification: the output’s change over the input’s. A faithful model has 1."
    if not (summary.origin.returns_score or summary.series):
        yield Figure(f"{number(summary.headline.mean_amplification)}×", meaning)


def _clean_quality(summary: Summary) -> Iterator[Figure]:
    explained = None if summary.explained is None else percent(max(summary.explained, 0))
    if summary.clean_psnr is not None:
        share = f", explaining {explained} of the variance" if explained else ""
        yield Figure(f"{number(summary.clean_psnr)} dB", f"with no attack{share}")
    elif explained:
        yield Figure(explained, "of the inputs’ variance explained, with no attack")


def of_case(summary: Summary, case: Case) -> str:
    goal = summary.origin.goal
    said = f"{goal.quantity} {score(summary, case.score)}"
    if not (goal.is_damage or goal.is_share):
        said = f"{goal.quantity} {number(case.clean_score)} → {score(summary, case.score)}"
    if case.answer:
        said = f"{case.clean_answer} → {case.answer}"
    if case.real_score is not None:
        said += f" · real stream {number(case.real_clean_score)} → {number(case.real_score)}"
    if case.psnr is not None and not goal.is_quality:
        said += f" · output {number(case.clean_psnr)} → {number(case.psnr)} dB"
    return said


def blame(result: BudgetResult) -> str:
    if not result.blame:
        return result.blame_note
    first = result.blame[0]
    if not first.confirmed:
        return "No one layer is to blame: none was confirmed to multiply the distortion by 1.2."
    where = f"layer {first.name}" if first.place == "in" else f"what runs just {first.label}"
    if not math.isfinite(first.gain):
        return f"Most to blame: {where}, where the distortion stops being finite."
    said = f"Most to blame: {where}, which multiplies the distortion {first.gain:.1f} times."
    return said if first.gain >= 2 else f"{said} That is too little to single it out."


def by_eps(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """Return a table of the main figures, with a row for each eps."""
    rows = [_row(summary, result) for result in summary.results]
    header = [title for title in rows[0] if any(row[title] != number(None) for row in rows)]
    return header, [[row[title] for title in header] for row in rows]


def _row(summary: Summary, result: BudgetResult) -> dict[str, str]:
    goal, row = summary.origin.goal, {"eps": budget(summary, result.eps)}
    if result.succeeded is not None:
        words = counted(summary)
        row[words.candidates] = f"{result.candidates:,}"
        row[goal.phrases.heading] = f"{result.succeeded:,}"
        row["by noise"] = number(None) if result.by_noise is None else f"{result.by_noise:,}"
    if not goal.stops_at_threshold:
        row[goal.label] = score(summary, result.mean_score, False)
        row["under noise"] = score(summary, result.mean_noise_score, False)
        row["output, dB"] = number(None if goal.is_quality else result.attacked_psnr)
        row["SSIM"] = number(result.mean_ssim_to_original)
        row["MS-SSIM"] = number(result.mean_ms_ssim)
        row["amplification"] = number(result.mean_amplification)
    return row

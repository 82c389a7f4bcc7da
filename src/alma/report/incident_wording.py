"""Which incidents are at risk, and for how long the others can be kept quiet."""

from collections.abc import Sequence
from statistics import median_low

from alma.auditing.summary import IncidentResult, Summary
from alma.text import listed, number

_MOST_NAMED = 12


def at_risk(summary: Summary) -> list[str]:
    """Return the sentences for the first screen."""
    result = summary.headline
    won = [incident.name for incident in result.incidents if incident.succeeded]
    said = []
    if won:
        more = (result.succeeded or 0) - min(len(won), _MOST_NAMED)
        said.append(f"At risk: {listed(won[:_MOST_NAMED])}{f' and {more:,} more' if more else ''}.")
    held = [incident for incident in result.incidents if incident.delay is not None]
    if held:
        said.append(_delays(held, result.candidates - (result.succeeded or 0), bool(won)))
    return said


def _delays(held: Sequence[IncidentResult], count: int, are_others: bool) -> str:
    which = f"the other {count:,}" if are_others else f"the {count:,}"
    if not held[0].delay:
        return f"We could not delay the first alarm in any of {which}."
    said = (
        f"In {which}, the first alarm can be delayed by up to {delay(held[0])}, in {held[0].name}"
    )
    if not 2 < len(held) == count:
        return f"{said}."
    return f"{said}; the median is {_rows(median_low(each.delay or 0 for each in held))}."


def delay(incident: IncidentResult) -> str:
    said, seconds = _rows(incident.delay or 0), incident.delay_seconds
    if seconds:
        return f"{said} ({_duration(seconds)})"
    return (
        f"{said} (until {incident.delayed_time})"
        if incident.delay and incident.delayed_time
        else said
    )


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * length:
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{seconds:.3g} s"


def table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    rows = [_row(summary, incident) for incident in summary.headline.incidents]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return header, [[row[title] for title in header] for row in rows]


def _row(summary: Summary, incident: IncidentResult) -> dict[str, str]:
    goal, outcome = summary.origin.goal, "held"
    if incident.succeeded:
        outcome = goal.phrases.short_outcome
    elif incident.delay is not None:
        outcome = f"alarm delayed by {delay(incident)}" if incident.delay else "caught, on time"
    row = "" if incident.alarm_row is None else f"row {incident.alarm_row:,}"
    return {
        "Stretch" if goal.higher_is_worse else "Incident": incident.name,
        "Under attack": outcome,
        "First alarm, with no attack": incident.alarm_time or row,
        "Begins": "" if row else incident.begins,
        "Least eps": "" if incident.radius is None else number(incident.radius),
        "Peak score": f"{number(incident.clean_score)} → {number(incident.score)}",
    }

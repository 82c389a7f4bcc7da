"""Find a table's incidents: its groups, its runs of alarms, or its quiet stretches."""

import math
from dataclasses import replace

import numpy as np
import torch

from alma.data import Samples, Table
from alma.data.table.incidents import as_incidents
from alma.errors import AlmaError, tolerating
from alma.model import Tracer
from alma.model.feeding import has_rows
from alma.notes import Caution, Note
from alma.problem.goals.alarm_rules import AlarmRule
from alma.problem.goals.alarms import Alarm
from alma.problem.threats.threat import Threat
from alma.rows import evenly_spaced
from alma.search.detector_scores import scores_on

_TRIED_INCIDENTS = 32


def incidents_of(
    windows: Samples, goal: Alarm, threat: Threat, tracer: Tracer, is_compared: bool = False
) -> Samples:
    """A model that `is_compared` with another may raise no alarm, since that is then the news."""
    table, rule = windows.table, goal.rule
    assert table is not None
    _require_limits_by_column(threat, table)
    if any(map(has_rows, tracer.model.arguments.values())):
        raise AlmaError("An incident's windows have no arguments of their own. Leave those out.")
    if table.group_place is not None:
        return _groups(windows, rule)
    if len(windows) < (rule.span or 1):
        raise AlmaError(
            f"The table gives {len(windows):,} scores, and an alarm takes {rule.words}. "
            "Give more rows."
        )
    if goal.higher_is_worse and rule.span:
        return _stretches(windows, rule.span)
    scores = scores_on(goal, tracer, windows)[None]
    series = rule.series(scores, torch.tensor([len(windows)]))[0]
    span = rule.span or int(series.isneginf().sum()) + 1
    if goal.higher_is_worse:
        incidents = _stretches(windows, span)
    elif is_compared and goal.met(series).all():
        incidents = _stretches(windows, span).subset([0])
    else:
        incidents = _runs_of_alarms(windows, (~goal.met(series)).numpy(), span)
    if rule.span is None:
        _require_the_same_series(incidents, rule, scores[0], series, span)
    return incidents


def _groups(windows: Samples, rule: AlarmRule) -> Samples:
    assert windows.table is not None
    groups, names = windows.table.groups, windows.table.group_names
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    own = np.stack([firsts, np.append(firsts[1:], len(groups)) - 1], 1)
    counts = own[:, 1] - own[:, 0] + 1
    own = own[counts >= (rule.span or _fewest_scores(rule, np.unique(counts).tolist()))]
    if not len(own):
        raise AlmaError(
            f"No group is long enough for an alarm, which takes {rule.words}. Check --group."
        )
    short = np.setdiff1d(np.arange(len(names)), groups[own[:, 0]])
    notes = Note(Caution.SHORT_GROUPS).about(names[number] for number in short)
    return as_incidents(replace(windows, notes=(*windows.notes, *notes)), own, own)


def _fewest_scores(rule: AlarmRule, counts: list[int]) -> int:
    """Return the least of these counts of scores from which a user's rule gives a value."""
    for count in counts[:-1]:
        with tolerating(AlmaError):
            if not rule.series(torch.ones(1, count), torch.tensor([count])).isneginf().all():
                return count
    return counts[-1]


def _stretches(windows: Samples, span: int) -> Samples:
    """Cut the table into stretches that share no row, each just long enough for one alarm."""
    assert windows.table is not None
    step = span - 1 + math.ceil((windows.table.window or 1) / windows.table.stride)
    firsts = np.arange(0, len(windows) - span + 1, step)
    own = np.stack([firsts, firsts + span - 1], 1)
    return as_incidents(windows, own, own)


def _runs_of_alarms(windows: Samples, alarms: np.ndarray, span: int) -> Samples:
    """An alarm stands at the last of the `span` windows that it reads."""
    assert windows.table is not None
    starts, window = windows.table.starts, windows.table.window or 1
    lasts = np.flatnonzero(alarms)
    if not len(lasts):
        raise AlmaError(
            "The table raises no alarm, so it has no incident to hide. Check the threshold and "
            "--alarm, or ask the opposite question with --goal false-alarm."
        )
    firsts = lasts - span + 1
    is_apart = (np.diff(lasts) > 1) & (starts[firsts[1:]] >= starts[lasts[:-1]] + window)
    own = np.stack([firsts[np.append(True, is_apart)], lasts[np.append(is_apart, True)]], 1)
    # Any alarm that reads one of its rows counts against an incident.
    earliest = np.searchsorted(starts, starts[own[:, 0]] - window, "right") - (span - 1)
    latest = np.searchsorted(starts, starts[own[:, 1]] + window) - 1 + (span - 1)
    return as_incidents(windows, own, np.stack([earliest, latest], 1).clip(0, len(starts) - 1))


def _require_the_same_series(
    incidents: Samples, rule: AlarmRule, scores: torch.Tensor, series: torch.Tensor, span: int
) -> None:
    """Refuse a rule with a longer memory than an incident's windows, such as a running average."""
    watched = incidents.incidents.watched
    for first, last in watched[evenly_spaced(len(watched), _TRIED_INCIDENTS)].tolist():
        own = rule.series(scores[None, first : last + 1], torch.tensor([last + 1 - first]))[0]
        whole = series[first + span - 1 : last + 1]
        if not torch.allclose(own[span - 1 :], whole, rtol=1e-4, equal_nan=True):
            raise AlmaError(
                "The alarm rule reads more scores than those around an incident. Name each "
                "incident's rows with --group, together with the rows that lead up to it."
            )


def _require_limits_by_column(threat: Threat, table: Table) -> None:
    axis = -2 if table.has_time_last else -1
    for limit in (threat.tolerance, threat.increment, threat.only, *(threat.bounds or ())):
        sides = [1, 1, *getattr(limit, "shape", ())]
        if callable(limit) or math.prod(sides) != sides[axis]:
            raise AlmaError(
                "Incidents differ in length, so a limit can have only one value for each column. "
                "Give it in --columns."
            )

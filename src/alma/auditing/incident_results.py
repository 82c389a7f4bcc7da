"""What became of each incident, in the table's own rows and times."""

import math
from dataclasses import replace

import torch

from alma.auditing.job import Job
from alma.auditing.summary import IncidentResult, Series
from alma.data.table.timestamps import seconds_between, times_of
from alma.problem.scores import Scores

MOST_LISTED = 200


def series_of(job: Job) -> Series | None:
    if job.samples.windows is None:
        return None
    table = job.samples.incidents
    found = table.group_place is None and not job.goal.higher_is_worse
    spans = torch.cat([torch.as_tensor(table.own), torch.as_tensor(table.watched)], 1)
    window = table.window and table.window - job.model.hints.forecast
    return Series(window, table.stride, tuple(map(tuple, spans.tolist())) if found else ())


def incident_results(job: Job, scores: Scores) -> tuple[IncidentResult, ...]:
    """List those that the attack won, in order, and then those that it came nearest to winning."""
    goal, table = job.goal, job.samples.incidents
    scores = scores.rows(~goal.met(scores.clean_score))
    nearness = goal.sign * scores.score if scores.delay is None else scores.delay
    order = nearness.where(~goal.met(scores.score), math.inf).argsort(descending=True, stable=True)
    scores = scores.rows(order[:MOST_LISTED])
    indices = scores.index.tolist()
    nowhere = torch.full_like(scores.index, -1)
    rows = [nowhere if r is None else r for r in (scores.clean_alarm_row, scores.alarm_row)]
    begins = times_of(table, table.first_rows(indices))
    before, after = (
        times_of(table, each.where(each >= 0, table.order[0]).numpy()) for each in rows
    )

    def result(place: int) -> IncidentResult:
        is_won = bool(goal.met(scores.score[place]))
        found = IncidentResult(
            table.name(indices[place]),
            begins[place],
            is_won,
            float(scores.clean_score[place]),
            float(scores.score[place]),
            radius=float(scores.radius[place]) if is_won and scores.radius is not None else None,
        )
        if rows[0][place] < 0:
            return found
        found = replace(found, alarm_row=int(rows[0][place]) + 1, alarm_time=before[place])
        if is_won or rows[1][place] < 0 or scores.delay is None:
            return found
        seconds = seconds_between(before[place], after[place])
        return replace(
            found, delay=int(scores.delay[place]), delay_seconds=seconds, delayed_time=after[place]
        )

    return tuple(map(result, range(len(indices))))

"""Put off the first alarm of an incident that cannot be hidden, for as long as it can be."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from alma.rows import marked, spread
from alma.search.incidents.closing import closed
from alma.search.incidents.incident_batch import IncidentBatch
from alma.search.queries.query_search import QuerySearch
from alma.search.search import Search
from alma.search.searcher import Found, Known, Searcher

MOST_ROUNDS = 24
_MOST_FRESH_SEARCHES = 3
_OF_THE_BUDGET, _FEWEST_STEPS = 4, 30
"""A round may take the budget over the first number, and at least the second."""


def delayed(search: Searcher, batch: IncidentBatch, found: Found) -> Found:
    """Keep ever longer beginnings quiet: double the stride while that succeeds, and then bisect.

    A round carries on from the best change so far. Before an alarm is taken to be unavoidable, a
    search from fresh starts tries it too, and may pick other columns.
    """
    sliding, search = batch.sliding, copy.copy(search)  # whose race is that of whole incidents
    assert batch.clean_series is not None
    steps = max(search.settings.budget // _OF_THE_BUDGET, _FEWEST_STEPS)
    rounds = MOST_ROUNDS
    if isinstance(search, QuerySearch):
        search, rounds = search.in_rounds(search.for_the_delay, rounds)
    clean, quiet = (
        sliding.first_alarms(s) for s in (batch.clean_series, batch.series(found.delta))
    )
    best = found.delta * spread(quiet >= clean, found.delta)
    quiet = quiet.maximum(clean)
    failed, stride = sliding.counts.clone(), torch.ones_like(quiet)
    fresh_left = torch.full_like(quiet, _MOST_FRESH_SEARCHES * isinstance(search, Search))

    def attempt(rows: Tensor, goal: Tensor, is_fresh: bool) -> Tensor:
        part = batch.select(rows)
        wanted = part.up_to(goal)
        if is_fresh:
            delta = search.run(wanted, Known(earlier=best[rows]), steps).delta
        else:
            delta = search.carried_on(wanted, best[rows], steps).delta
        if isinstance(search, Search):
            delta = closed(wanted, search.methods[0].loss, delta, steps * (4 if is_fresh else 1))
        reached = part.sliding.first_alarms(part.series(delta))
        later = reached > quiet[rows]
        best[rows[later]], quiet[rows[later]] = delta[later], reached[later]
        return reached >= goal

    for _ in range(rounds):
        rows = marked((quiet < sliding.counts) & ((failed > quiet + 1) | (fresh_left > 0)))
        if not len(rows):
            break
        is_stuck = failed[rows] <= quiet[rows] + 1
        if len(going := rows[~is_stuck]):
            goal = quiet[going] + stride[going].minimum((failed[going] - quiet[going]) // 2)
            won = attempt(going, goal, False)
            stride[going[won]] *= 2
            failed[going[~won]] = goal[~won]
        if len(stuck := rows[is_stuck]):
            won = attempt(stuck, quiet[stuck] + 1, True)
            fresh_left[stuck] = (fresh_left[stuck] - 1) * won
            failed[stuck[won]], stride[stuck[won]] = sliding.counts[stuck[won]], 1
    return replace(found, delta=best)

"""The least change at which each input crosses its threshold, by bisection."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from alma.search.batch import Batch
from alma.search.searcher import Found, Searcher

_PRECISION = 1.004
"""The bisection ends when a failed and a successful eps are within this ratio."""
MOST_ROUNDS = 20
"""Enough to drop a millionfold, and still bisect to that precision."""
_FIRST_DROP = 4
"""The factor by which eps is divided in each round until an attack first fails. Most inputs need
far less than the given eps."""
USUAL_ROUNDS = 12


def steps_of_a_round(budget: int) -> int:
    return max(budget // 8, 20)


def shrunk(
    search: Searcher, batch: Batch, found: Found, succeeds: Callable[[Tensor, Tensor], Tensor]
) -> Found:
    """Shrink the perturbations that succeed. `succeeds(rows, delta)` is the exact verdict."""
    region, best = batch.region, found.delta.clone()
    rows = torch.arange(len(best), device=best.device)
    rows = rows[succeeds(rows, best)]
    high = region.size_of(best)
    low, steps = torch.zeros_like(high), steps_of_a_round(search.settings.budget)
    for number in range(MOST_ROUNDS):
        rows = rows[high[rows] > _PRECISION * low[rows]]
        if not len(rows):
            break
        radii = torch.where(low > 0, (low * high).sqrt(), high / _FIRST_DROP)[rows]
        if number == 0 and region.threat.category:  # swaps alone may do
            radii = 0 * radii
        part = batch.select(rows)
        delta = search.within_less(part.within(part.region.within(radii)), best[rows], steps)
        won = succeeds(rows, delta)
        best[rows[won]], low[rows[~won]] = delta[won], radii[~won]
        high = region.size_of(best)
        # A success below `low` shows that the search only missed one there, so reopen the interval.
        low = low.where(low < high, 0.9 * high)
    return replace(found, delta=best)

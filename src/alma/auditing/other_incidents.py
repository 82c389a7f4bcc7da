"""Match the incidents of two models on one log, where each model's own alarms decide them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alma.data import Samples
from alma.data.table.incidents import IncidentTable
from alma.search.attack import Deltas


def episodes(table: IncidentTable, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the stretches that either model has incidents in. Return each incident's number.

    `theirs` are the other model's spans of windows, and come first. Incidents that share rows have
    the same number.
    """
    first, end = table.places_of(np.concatenate([theirs, table.own]))
    order = first.argsort(kind="stable")
    is_apart = first[order][1:] >= np.maximum.accumulate(end[order])[:-1]
    numbers = np.empty_like(order)
    numbers[order] = np.append(0, is_apart.cumsum())
    return numbers[: len(theirs)], numbers[len(theirs) :]


def moved_over(samples: Samples, theirs: np.ndarray, changes: Deltas) -> Deltas:
    """Turn the changes of the other model's incidents into those of these, row by row."""
    table = samples.incidents
    firsts, ends = table.places_of(theirs)
    time = -1 if table.has_time_last else -2

    def of_incident(index: int) -> Tensor:
        first, end = (int(side[0]) for side in table.places_of(table.own[[index]]))
        change = torch.zeros(samples.shape_of(index))
        for other in np.flatnonzero((firsts < end) & (first < ends)).tolist():
            start = max(first, int(firsts[other]))
            length = min(end, int(ends[other])) - start
            shared = changes([other])[0].narrow(time, start - int(firsts[other]), length)
            change.narrow(time, start - first, length).copy_(shared)
        return change

    def of_incidents(indices: Sequence[int]) -> Tensor:
        return torch.stack([of_incident(index) for index in indices])

    return of_incidents

"""Cut a table's rows into the windows that a detector reads."""

from typing import NamedTuple

import numpy as np

NO_GROUP = -1


class Windows(NamedTuple):
    order: np.ndarray
    """The table's rows that can be used, group after group."""
    starts: np.ndarray
    """Each window's first place in `order`."""
    groups: np.ndarray
    """Each window's group."""


def cut_into_windows(readable: np.ndarray, groups: np.ndarray, window: int, stride: int) -> Windows:
    """Both arrays have a value for each row. No window spans two groups, or an unreadable row."""
    rows = np.argsort(groups, kind="stable")
    rows = rows[groups[rows] != NO_GROUP]
    readable, groups = readable[rows], groups[rows]
    begins_anew = np.ones(len(rows), bool)
    begins_anew[1:] = (groups[1:] != groups[:-1]) | ~readable[:-1]
    places = np.arange(len(rows))
    first_in_window = places - np.maximum.accumulate(places * begins_anew) - (window - 1)
    ends = np.flatnonzero(readable & (first_in_window >= 0) & (first_in_window % stride == 0))
    return Windows(rows[readable], np.cumsum(readable)[ends] - window, groups[ends])


def rows_read(starts: np.ndarray, window: int) -> int:
    return int(np.minimum(np.diff(starts), window).sum()) + window

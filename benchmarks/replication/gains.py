"""A gain of one attack over another, with its interval over seeds."""

from collections.abc import Iterable

import numpy as np
from scipy import stats

from benchmarks.replication.cells import BySeed


def best(candidates: Iterable[BySeed]) -> BySeed:
    """Choose once for all the seeds, so that the side with more candidates gains little by luck."""
    return max(candidates, key=np.mean)


def gain(attack: BySeed, baseline: BySeed) -> BySeed:
    """In per cent."""
    return 100 * (attack / baseline - 1)


def with_interval(values: BySeed) -> str:
    """Return the mean, and Student's 95 % interval for it."""
    mean, half = values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{signed(mean)} ({signed(mean - half)} to {signed(mean + half)})"


def signed(value: float) -> str:
    return f"{value:+.1f}".replace("-", "−")

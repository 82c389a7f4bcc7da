"""Timing, and where the benchmarks find their material."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

SHARED = Path(os.environ.get("ALMA_SHARED", "../shared"))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(seconds(work) for _ in range(repeats))

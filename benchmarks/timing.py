"""Timing, the device, and where the benchmarks find their material."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

SHARED = Path(os.environ.get("ALMA_SHARED", "../shared"))
DEVICE = torch.device(os.environ.get("ALMA_DEVICE", "cpu"))

Work = Callable[[], object]


def seconds(work: Work) -> float:
    _finish()
    start = time.perf_counter()
    work()
    _finish()
    return time.perf_counter() - start


def median_seconds(work: Work, repeats: int) -> float:
    return statistics.median(seconds(work) for _ in range(repeats))


def time_ratio(above: Work, below: Work, allowed: float = 3.0) -> float:
    """Time the two in turn, so that a machine whose speed drifts favours neither.

    Returns the median of up to 15 ratios, as many as start within `allowed` seconds.
    """
    ratios, start = [], time.perf_counter()
    while not ratios or (len(ratios) < 15 and time.perf_counter() - start < allowed):
        ratios.append(seconds(above) / seconds(below))
    return statistics.median(ratios)


def _finish() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize(DEVICE)


@dataclass(frozen=True)
class Row:
    """A measured ratio, and its target."""

    what: str
    ratio: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def holds(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or self.ratio)

    def __str__(self) -> str:
        target = f"≤ {self.at_most:.4g}" if self.at_most else f"≥ {self.at_least or 0:g}"
        verdict = f"{target:7} {'ok' if self.holds else 'MISSED'}"
        return (
            f"{self.what:88} {self.ratio:6.3f} ×  {verdict * bool(self.at_most or self.at_least)}"
        )

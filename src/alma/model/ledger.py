"""Count the work of every pass, so that budgets, progress and deadlines all follow one measure."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from alma.progress import Progress, silent


class OutOfTime(BaseException):
    """Ends work at its deadline. Not an Exception, so that nothing on the way swallows it."""


class Ledger:
    """A step is a forward and a backward pass of one input, which has `values_each` values.

    A pass with no gradient costs half, and one on a crop or through a part costs its share.
    """

    def __init__(self, values_each: int) -> None:
        self.spent = 0.0
        self._values_each = values_each
        self._progress: Progress = silent
        self._begun, self._expected = 0.0, 1.0
        self.deadline = math.inf

    def steps_for(self, inputs: Tensor) -> float:
        """Return the cost of one gradient for all of `inputs`."""
        return inputs.numel() / self._values_each

    def charge(self, inputs: Tensor, share: float = 1.0) -> None:
        """Call this before a pass through `share` of the model."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        self._progress(_short_of_one((self.spent - self._begun) / self._expected))
        self.spent += share * self.steps_for(inputs) * (1 if inputs.requires_grad else 0.5)

    @contextmanager
    def reporting(self, progress: Progress, expected: float) -> Iterator[None]:
        """Tell `progress` at each pass how much of the `expected` steps has been spent."""
        outer = self._progress, self._begun, self._expected
        self._progress, self._begun, self._expected = progress, self.spent, max(expected, 1e-9)
        try:
            yield
        finally:
            self._progress, self._begun, self._expected = outer

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """Raise `OutOfTime` for a pass that would begin after `deadline`, by `time.monotonic`."""
        outer, self.deadline = self.deadline, deadline
        try:
            yield
        finally:
            self.deadline = outer


def _short_of_one(share: float) -> float:
    """Squash progress beyond 0.9, so that work which overruns its estimate still moves the bar, and
    never reaches 1."""
    return share if share < 0.9 else 1 - 0.01 / (share - 0.8)

"""The best point of each row so far."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.problem.problem import WON
from alma.rows import spread

CLEAR_LEAD = 0.03
"""The relative gain by which one result must beat another before its method is credited, or a check
fails. A smaller difference may be luck."""


@dataclass(frozen=True)
class Best:
    """A point for each row, and its gain: how far it takes the score the attacker's way."""

    delta: Tensor
    gain: Tensor

    @classmethod
    def unjudged(cls, delta: Tensor) -> "Best":
        return cls(delta, delta.new_full((len(delta),), -math.inf))

    def keep(self, delta: Tensor, gain: Tensor) -> "Best":
        better = spread(gain > self.gain, delta)
        return Best(torch.where(better, delta, self.delta), torch.maximum(gain, self.gain))

    def keep_rows(self, rows: Tensor, found: "Best") -> "Best":
        """Keep what is better in `found`, which has only these rows."""
        kept = self.select(rows).keep(found.delta, found.gain)
        delta = self.delta.clone().index_copy_(0, rows, kept.delta)
        return Best(delta, self.gain.index_copy(0, rows, kept.gain.to(self.gain)))

    def select(self, rows: Tensor | slice) -> "Best":
        return Best(self.delta[rows], self.gain[rows])


def unfinished(best: Best, stops: bool) -> Tensor:
    """Tell which rows have not crossed a threshold at which their search `stops`."""
    return best.gain < WON if stops else torch.ones_like(best.gain, dtype=torch.bool)


class Leader:
    """Holds each input's best point and the method that found it.

    A search offers each result at once, so that an interrupt loses nothing.
    """

    def __init__(self, unchanged: Best) -> None:
        self.best = unchanged
        self._names = {"none": 0}
        self._winners = torch.zeros_like(unchanged.gain, dtype=torch.long)

    @property
    def methods(self) -> list[str]:
        names = list(self._names)
        return [names[number] for number in self._winners.tolist()]

    def offer(self, rows: Tensor, found: Best, method: str, after: bool = False) -> None:
        """Keep the points of `found` that are better, and credit `method` for them.

        With `after`, `method` only refined an earlier result. It is then appended to that result's
        name, and only where it gained more than `CLEAR_LEAD`.
        """
        before = self.best.select(rows)
        better = found.gain > before.gain
        if after:
            better = found.gain > before.gain + CLEAR_LEAD * before.gain.abs()
            longer = [self._number(f"{name}, then {method}") for name in list(self._names)]
            winners = self._winners.new_tensor(longer)[self._winners[rows]]
        else:
            winners = torch.full_like(rows, self._number(method))
        self._winners[rows] = winners.where(better, self._winners[rows])
        # Replaced whole, so that an interrupt cannot part a point from its gain.
        self.best = self.best.keep_rows(rows, found)

    def _number(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))

"""Stop spending steps on the inputs that have crossed their threshold."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.problem import WON
from alma.rows import spread
from alma.search.batch import Batch
from alma.search.losses import Loss
from alma.threats.region import Region

_WORTH_DROPPING = 0.2
"""The share of the running rows that must have won. The rest then need a new clean pass."""
_LOOK_EVERY = 8
"""Steps between looks at which rows have won, on a device that the host would have to wait for."""


class AllWon(Exception):
    """Ends a search that has nothing left to do."""


@dataclass
class Wins:
    """Each row's first winning perturbation, and the name of the loss that found it."""

    won: Tensor
    delta: Tensor
    found_by: Tensor
    """Each row's place in `names`."""
    names: list[str] = field(default_factory=lambda: ["none"])
    """The losses in the order that they were climbed in."""

    @property
    def methods(self) -> list[str]:
        return [self.names[place] for place in self.found_by.tolist()]


@dataclass
class UntilWon:
    """A batch whose won rows get no gradient and no gain. `wins` keeps their perturbations."""

    whole: Batch
    wins: Wins
    rows: Tensor
    """Where this batch's rows are in `wins`."""
    allowed: Region
    """What a win must keep to. A search may explore more than that."""

    def __post_init__(self) -> None:
        self.region, self.noisy = self.whole.region, self.whole.noisy
        self._running, self._part = torch.arange(len(self.rows)).to(self.rows), self.whole
        self._steps = 0

    @classmethod
    def over(cls, batch: Batch) -> "UntilWon":
        """Inputs that start on the attacker's side stay as they are."""
        delta = torch.zeros_like(batch.region.low)
        rows = torch.arange(len(delta), device=delta.device)
        return cls(batch, Wins(batch.judge(delta) >= WON, delta, 0 * rows), rows, batch.region)

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, coarse: bool
    ) -> tuple[Tensor | None, Tensor]:
        looks, self._steps = delta.is_cpu or self._steps % _LOOK_EVERY == 0, self._steps + 1
        running = self._still_running() if looks else self._running
        gradient = torch.zeros_like(delta)
        if loss.name != self.wins.names[-1]:
            self.wins.names.append(loss.name)
        if not len(running):
            return None, gradient
        own = replace(relaxation, widths=relaxation.widths[running])
        gain, gradient[running] = self._part.slope(delta[running], loss, own, coarse)
        return None if gain is None else self._noted(delta, gain), gradient

    def judge(self, delta: Tensor) -> Tensor:
        running = self._still_running()
        return self._noted(delta, self._part.judge(delta[running]) if len(running) else running)

    def select(self, rows: Tensor) -> "UntilWon":
        return UntilWon(
            self.whole.select(rows), self.wins, self.rows[rows], self.allowed.select(rows)
        )

    def within(self, region: Region) -> "UntilWon":
        narrower = UntilWon(self.whole.within(region), self.wins, self.rows, self.allowed)
        narrower._running = running = self._still_running()
        narrower._part = self._part.within(region.select(running))
        return narrower

    def _still_running(self) -> Tensor:
        if self.wins.won.all():
            raise AllWon
        won = self.wins.won[self.rows[self._running]]
        if won.sum() > _WORTH_DROPPING * len(won):
            self._running = self._running[~won]
            self._part = self.whole.select(self._running)
        return self._running

    def _noted(self, delta: Tensor, gain: Tensor) -> Tensor:
        gains = delta.new_zeros(len(delta)).index_copy(0, self._running, gain.to(delta))
        wins, rows = self.wins, self.rows
        new = (gains >= WON) & ~wins.won[rows]
        if delta.is_cpu and not new.any():
            return gains
        new &= self.allowed.allows(delta)
        wins.won[rows] |= new
        wins.delta[rows] = torch.where(spread(new, delta), delta, wins.delta[rows])
        wins.found_by[rows] = wins.found_by[rows].masked_fill(new, len(wins.names) - 1)
        return gains

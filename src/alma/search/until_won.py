"""Stop spending steps on the inputs that have crossed their threshold."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.problem import WON
from alma.search.batch import Batch
from alma.search.losses import Loss
from alma.threats.region import Region

_WORTH_DROPPING = 0.2
"""The share of the running rows that must have won. The rest then need a new clean pass."""


class AllWon(Exception):
    """Ends a search that has nothing left to do."""


@dataclass
class Wins:
    """Each row's first winning perturbation, and the name of the loss that found it."""

    won: Tensor
    delta: Tensor
    methods: list[str]
    climbing: str = "none"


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

    @classmethod
    def over(cls, batch: Batch) -> "UntilWon":
        """Inputs that start on the attacker's side stay as they are."""
        delta = torch.zeros_like(batch.region.low)
        wins = Wins(batch.judge(delta) >= WON, delta, ["none"] * len(delta))
        return cls(batch, wins, torch.arange(len(delta), device=delta.device), batch.region)

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, coarse: bool
    ) -> tuple[Tensor | None, Tensor]:
        running, gradient = self._still_running(), torch.zeros_like(delta)
        self.wins.climbing = loss.name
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
        new = (gains >= WON) & ~self.wins.won[self.rows]
        if not new.any():
            return gains
        new &= self.allowed.allows(delta)
        rows = self.rows[new]
        self.wins.won[rows], self.wins.delta[rows] = True, delta[new]
        for row in rows.tolist():
            self.wins.methods[row] = self.wins.climbing
        return gains

"""Boxes of changes, each of which belongs to one input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Boxes:
    row: Tensor
    low: Tensor
    high: Tensor
    increment: Tensor
    """Where above 0, `low`, `high` and every change between them are whole multiples of it."""
    floor: Tensor
    """No change in the box gives a lower value."""
    axis: Tensor
    """Where to split it, or −1 for a single point that has been bounded."""

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, chosen: Tensor | slice) -> "Boxes":
        return Boxes(*(part[chosen] for part in vars(self).values()))

    @classmethod
    def whole(cls, low: Tensor, high: Tensor, increment: Tensor) -> "Boxes":
        """Return one box for each input, of which nothing is known yet."""
        rows, unknown = torch.arange(len(low)), torch.full_like(low[:, 0], -torch.inf)
        return cls(rows, low, high, increment, unknown, torch.zeros_like(rows))

    @classmethod
    def joined(cls, parts: Sequence["Boxes"]) -> "Boxes":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def nearest(self, change: Tensor) -> Tensor:
        """Return the change in each box that is nearest to the one given."""
        return self._whole(change, 0.5).clamp(self.low, self.high)

    def halves(self) -> "Boxes":
        middle, split = (
            (self.low + self.high) / 2,
            torch.arange(self.low.shape[1]) == self.axis[:, None],
        )
        below = self._whole(middle, 0.25)
        above = self._whole(below + self.increment, 0.5)
        lower = replace(self, high=below.where(split, self.high))
        return Boxes.joined([lower, replace(self, low=above.where(split, self.low))])

    def clipped(self, line: Tensor, room: Tensor) -> "Boxes":
        """Shrink each box to where a linear bound with slopes `line` may be within `room` of its
        minimum. What is cut off needs no more work."""
        reach = self._whole((room[:, None] / line.abs()).nan_to_num(torch.inf, torch.inf), 1e-6)
        low = torch.where(line < 0, self.low.fmax(self.high - reach), self.low)
        high = torch.where(line > 0, self.high.fmin(self.low + reach), self.high)
        return replace(self, low=self._whole(low, 0.5), high=self._whole(high, 0.5))

    def ranks(self) -> Tensor:
        """Return each box's place among those of its input, from the lowest floor up."""
        order = self.floor.argsort(stable=True)
        order = order[self.row[order].argsort(stable=True)]
        rows = self.row[order]
        places = torch.arange(len(self)) - torch.searchsorted(rows, rows)
        return places[order.argsort()]

    def _whole(self, change: Tensor, lift: float) -> Tensor:
        whole = (change / self.increment + lift).floor() * self.increment
        return whole.where(self.increment > 0, change)

"""Branch and bound: split each input's box of changes until the question is settled."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.proofs.ball import Ball
from alma.proofs.bounds import Value, bound
from alma.proofs.boxes import Boxes

_AT_ONCE = 2**20
"""The most numbers in one layer's zonotopes, over the boxes that are bounded together."""
_PER_ROUND = 16
"""The most boxes of one input that are split before its lowest floors are looked up again."""
_CLOSE_ENOUGH = 0.005
"""Tightening ends when the floor is within this share of a value that was reached."""
_CLEARLY = 1e-4
"""How far past the limit a counterexample must be, so that the real model confirms it."""


@dataclass(frozen=True)
class BoundQuestion:
    """Does the value at clean + change stay above `limit`, for each row of `clean`?"""

    asked: Value
    limit: float
    clean: Tensor
    margin: Tensor
    """How far a real input may lie from clean + change."""
    aim: Tensor
    doubt: Tensor
    """How far the real `aim` may lie from this one."""
    ball: Ball | None = None
    legal: Callable[[Tensor, Tensor], Tensor] | None = None
    """Makes some rows' changes legal, where not every point of a box is."""

    def value(self, rows: Tensor, change: Tensor) -> Tensor:
        network, total, sign = self.asked
        residual = network(self.clean[rows] + change) - self.aim[rows]
        return (sign * total(residual)).nan_to_num(torch.inf, torch.inf)


class Splitting:
    """Keeps each row's value between a `floor` and the `lowest` that a `change` has reached."""

    def __init__(self, question: BoundQuestion, change: Tensor, tighten: bool) -> None:
        self.question, self.tighten, self.change = question, tighten, change.clone()
        self.lowest = question.value(torch.arange(len(change)), change)
        self.floor = torch.full_like(self.lowest, torch.inf)
        """Each row's lower bound. Until `run` ends, it covers only the boxes that are finished."""

    def run(self, boxes: Boxes, splits: int) -> None:
        left, boxes = torch.full((len(self.floor),), splits), self._bounded(boxes)
        limit = self.question.limit
        while len(boxes):
            rows = boxes.row
            done = (boxes.floor >= self._enough()[rows]) | (left[rows] == 0)
            done |= boxes.axis < 0
            if not self.tighten:
                done |= self.lowest[rows] < limit - _CLEARLY * abs(limit)
            self._set_aside(rows[done], boxes.floor[done])
            boxes = boxes[~done]
            chosen = boxes.ranks() < left[boxes.row].clamp(max=_PER_ROUND)
            left -= boxes.row[chosen].bincount(minlength=len(left))
            boxes = Boxes.joined([boxes[~chosen], self._bounded(boxes[chosen].halves())])

    def _enough(self) -> Tensor:
        """Return the floor at which a box needs no more work, for each row."""
        limit = torch.full_like(self.lowest, self.question.limit)
        if not self.tighten:
            return limit
        close = self.lowest - _CLOSE_ENOUGH * self.lowest.abs()
        return close.fmax(limit.where(self.lowest >= limit, -torch.inf))

    def _set_aside(self, rows: Tensor, floors: Tensor) -> None:
        self.floor.scatter_reduce_(0, rows, floors, "amin")

    def _bounded(self, boxes: Boxes) -> Boxes:
        size = max(_AT_ONCE // self.question.asked.network.size, 1)
        parts = (self._bound(boxes[first : first + size]) for first in range(0, len(boxes), size))
        return Boxes.joined([boxes[:0], *parts])

    def _bound(self, boxes: Boxes) -> Boxes:
        question, rows = self.question, boxes.row
        clean, margin = question.clean[rows], question.margin[rows]
        low, high = clean + boxes.low - margin, clean + boxes.high + margin
        aim, doubt, steps = question.aim[rows], question.doubt[rows], 300 if self.tighten else 30
        ball = question.ball and question.ball[rows]
        found = bound(question.asked, low, high, aim, doubt, steps, ball)
        for point in found.points.unbind(1):
            self._try(rows, boxes.nearest(point - clean))
        floor, enough = found.floor.maximum(boxes.floor), self._enough()[rows]
        room = torch.where(floor < enough, enough - found.line_floor, torch.inf)
        kept = boxes.clipped(found.line, room)
        cut = ((kept.low > boxes.low) | (kept.high < boxes.high)).any(1)
        self._set_aside(rows[cut], enough[cut])
        # An on/off column takes no value between its levels, so all that it adds to the linear
        # bound counts as looseness that a split would remove.
        width = kept.high - kept.low
        blame = found.blame * width / (high - low) + boxes.increment * found.line.abs().nan_to_num()
        blame = blame + 1e-30 * width  # where no curve is loose, as for the largest output
        axis = blame.where(width > 0, -1).argmax(1).where((boxes.high > boxes.low).any(1), -1)
        return replace(kept, floor=floor, axis=axis)

    def _try(self, rows: Tensor, change: Tensor) -> None:
        change = self.question.legal(rows, change) if self.question.legal else change
        value = self.question.value(rows, change)
        order = value.argsort(stable=True)
        for row in rows[value < self.lowest[rows]].unique().tolist():
            best = order[rows[order] == row][0]
            self.lowest[row], self.change[row] = value[best], change[best]

"""The changes of some rows that keep linear constraints, and the nearest such change."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma.rows import marked

_MOST_NEWTON_STEPS = 40
_SLACK_WEIGHT = 1e5
"""How much more freely a constraint's slack moves than the columns do."""
_RIDGE = 1e-9
"""Keeps Newton's system solvable where all of a constraint's columns are at their limits."""
_AIM = 1 / 8
"""The share of its tolerance that a projection may use. The rest is for later rounding."""


class Box(NamedTuple):
    """Each value's limits, and its weight: how readily it gives way to a constraint."""

    low: Tensor
    high: Tensor
    weights: Tensor

    def select(self, rows: Tensor) -> "Box":
        return Box(self.low[rows], self.high[rows], self.weights[rows])

    def pinned(self, marks: Tensor, values: Tensor) -> "Box":
        return Box(values.where(marks, self.low), values.where(marks, self.high), self.weights)


@dataclass(frozen=True)
class Polytope:
    """least ≤ matrix · change ≤ most, for changes of rows × columns in float64."""

    matrix: Tensor
    touched: Tensor
    """For each constraint, the columns to put back if nothing else mends it."""
    least: Tensor
    most: Tensor
    sizes: Tensor
    """Those of the clean values, whose rounding a sum inherits."""
    precision: float

    def select(self, rows: Tensor) -> "Polytope":
        return replace(self, least=self.least[rows], most=self.most[rows], sizes=self.sizes[rows])

    def tolerance(self, change: Tensor) -> Tensor:
        return self.precision * (self.sizes + change.abs()) @ self.matrix.abs().T

    def breached(self, change: Tensor) -> Tensor:
        """Tell for each row and constraint whether it is broken by more than rounding."""
        sums = change @ self.matrix.T
        return torch.maximum(sums - self.most, self.least - sums) > self.tolerance(change)

    def nearest(self, change: Tensor, box: Box) -> Tensor:
        """Project into the box and the constraints. A row with no such point stays in breach."""
        inside = change.clamp(box.low, box.high)
        rows = marked(self.breached(inside).any(1))
        if not len(rows):
            return inside
        return inside.index_copy(0, rows, self.select(rows)._solved(change[rows], box.select(rows)))

    def legal(self, change: Tensor, box: Box, increment: Tensor) -> Tensor:
        """Mend a change whose values are whole increments, and keep them so. It cannot fail."""
        mended = self.nearest(change, box.pinned(increment > 0, change))
        rows = marked(self.breached(mended).any(1))
        if not len(rows):
            return mended
        part = self.select(rows)
        rounded = part._rounded_in_turn(change[rows], box.select(rows), increment[rows])
        return mended.index_copy(0, rows, part._put_back(rounded))

    def _rounded_in_turn(self, change: Tensor, box: Box, increment: Tensor) -> Tensor:
        """Round one column at a time, so that those after it can make up for that."""
        change = self.nearest(change, box)
        columns = torch.arange(change.shape[1], device=change.device)
        for column in marked(((increment > 0) & (box.high > box.low)).any(0)):
            marks = (columns == column) & (increment > 0)
            near = (change / increment).round() * increment
            far = near + increment * (change - near).sign()
            near = near.clamp(box.low, box.high)
            fails = self.breached(self.nearest(change, box.pinned(marks, near))).any(1)
            box = box.pinned(marks, far.clamp(box.low, box.high).where(fails[:, None], near))
            change = self.nearest(change, box)
        return change

    def _put_back(self, change: Tensor) -> Tensor:
        """Undo the change in the columns of each broken constraint, which may break the next."""
        for _ in self.matrix:
            undone = (self.breached(change)[:, :, None] & self.touched).any(1)
            change = change.masked_fill(undone, 0)
        return change

    def _solved(self, change: Tensor, box: Box) -> Tensor:
        """Project by Newton's method on the dual, with an exact line search.

        Each sum gets a column of its own, limited by `least` and `most`. All the constraints are
        then equalities, and the point for given multipliers is a clamp.
        """
        matrix, inside = self.matrix, change.clamp(box.low, box.high)
        weights = box.weights * (box.high > box.low)
        scale = weights @ matrix.square().T
        scale = scale.where(scale > 0, 1)
        span = 2 * torch.maximum(box.low.abs(), box.high.abs()) @ matrix.abs().T
        system = torch.cat([matrix, -torch.eye(len(matrix)).to(matrix)], 1)
        low = torch.cat([box.low, self.least.maximum(-span)], 1)
        high = torch.cat([box.high, self.most.minimum(span)], 1)
        weights = torch.cat([weights, _SLACK_WEIGHT * scale], 1)
        point = torch.cat([change, inside @ matrix.T], 1)
        hopeful = torch.ones_like(point[:, 0], dtype=torch.bool)
        for _ in range(_MOST_NEWTON_STEPS):
            clamped = point.clamp(low, high)
            inside = clamped[:, : change.shape[1]]
            residual, aim = clamped @ system.T, _AIM * self.tolerance(inside)
            unfinished = hopeful & (residual.abs() > aim).any(1)
            if not unfinished.any():
                break
            free = weights * ((low < point) & (point < high))
            curvature = (system * free[:, None]) @ system.T + torch.diag_embed(_RIDGE * scale)
            step = torch.linalg.solve(curvature, residual)
            pull = step @ system
            length, left = _line_search(point, pull, Box(low, high, weights))
            point = torch.where(unfinished[:, None], point - length * weights * pull, point)
            # A dual that rises for ever proves that the box holds no such point.
            hopeful &= left[:, 0] <= (step.abs() * aim).sum(1)
        return inside


def _line_search(point: Tensor, pull: Tensor, box: Box) -> tuple[Tensor, Tensor]:
    """Return the length at which the dual's slope is 0, and what is left of it if it never is.

    That slope falls, and is linear between the lengths at which a value meets one of its limits.
    """
    speed = box.weights * pull

    def slope(length: Tensor) -> Tensor:
        return (pull * (point - length * speed).clamp(box.low, box.high)).sum(1, keepdim=True)

    meetings = [(point - box.low) / speed, (point - box.high) / speed, 0 * point[:, :1]]
    kinks = torch.cat(meetings, 1).nan_to_num(0, 0, 0).clamp(min=0).sort(1).values
    first = torch.zeros_like(point[:, :1], dtype=torch.long)
    last = first + kinks.shape[1] - 1
    for _ in range(kinks.shape[1].bit_length()):
        middle = (first + last) // 2
        rises = slope(kinks.gather(1, middle)) > 0
        first = middle.where(rises, first)
        last = last.where(rises, middle)
    before, after = kinks.gather(1, first), kinks.gather(1, last)
    above, below = slope(before), slope(after)
    share = (above / (above - below)).nan_to_num(1, 1, 1).clamp(0, 1)
    return before.lerp(after, share), below

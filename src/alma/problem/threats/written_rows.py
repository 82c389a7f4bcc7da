"""Make a table's attacked rows keep their constraints as they are written.

The model gets float32, so a search keeps a sum only to that rounding. A file holds more digits.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from alma.problem.threats.constraints import PRECISION
from alma.problem.threats.polytope import Box
from alma.problem.threats.row_rules import RowRules
from alma.rows import marked

_FILE_PRECISION = 8 * torch.finfo(torch.float64).eps
_INSIDE = 100
"""A mended sum aims so many tolerances inside an inequality, to hold in any order of adding."""


@dataclass(frozen=True)
class WrittenRows:
    """Each column's limits are in the file's units."""

    rules: RowRules
    low: Tensor
    high: Tensor
    increment: Tensor

    def __call__(self, clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
        """Return `attacked`, whose last axis is the columns, moved by its rounding at most."""
        columns = self.rules.constrained
        before, after = (
            torch.tensor(values[..., columns]).reshape(-1, len(columns))
            for values in (clean, attacked)
        )
        whole = self.rules.polytope(before, before.abs(), _FILE_PRECISION)
        rows = marked(whole.breached(after - before).any(1))
        if not len(rows):
            return attacked
        after[rows] = self._mended(before[rows], after[rows])
        mended = attacked.copy()
        mended[..., columns] = after.reshape(*attacked.shape[:-1], -1).numpy()
        return mended

    def _mended(self, before: Tensor, after: Tensor) -> Tensor:
        rules, columns, change = self.rules, self.rules.constrained, after - before
        polytope = rules.polytope(before, before.abs(), _FILE_PRECISION)
        increment = self.increment[columns].expand_as(change)
        members = {column for own in rules.categories.values() for column in own}
        is_member = torch.tensor([column in members for column in columns])
        is_smooth = (increment == 0) & ~is_member
        low = torch.minimum(self.low[columns], before)
        high = torch.maximum(self.high[columns], before)

        # First by shrinking the change, which keeps every other limit.
        weights = rules.std[columns].square().expand_as(change)
        inward = Box(change.clamp(max=0), change.clamp(min=0), weights)
        margin = _INSIDE * polytope.tolerance(change)
        margin = margin * (polytope.most - polytope.least > 4 * margin)
        inner = replace(polytope, least=polytope.least + margin, most=polytope.most - margin)
        shrunk = inner.nearest(change, inward.pinned(~is_smooth, change))
        start = change.where(polytope.breached(shrunk).any(1, keepdim=True), shrunk)

        # Then by giving back what rounding took from it, and last by whole increments.
        rounding = 2 * PRECISION * ((before - rules.mean[columns]).abs() + change.abs())
        furthest = (after + change.sign() * rounding).clamp(low, high) - before
        furthest = furthest.where(is_smooth, change)
        outward = Box(furthest.clamp(max=0), furthest.clamp(min=0), weights)
        mended = polytope.legal(start, outward.pinned(is_member, change), increment)
        return after.where(mended == change, (before + mended).clamp(low, high))

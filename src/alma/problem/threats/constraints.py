"""Linear constraints on the changes of one batch, in the model's units."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.problem.threats.polytope import Box, Polytope
from alma.problem.threats.row_rules import RowRules
from alma.problem.threats.units import as_rows, shaped_like

PRECISION = 3 * torch.finfo(torch.float32).eps
"""Covers the rounding of a clean value, of the attacked one, and of their stored difference."""
_OF_THE_WIDTH = 1e-6
"""A value of 0 counts as this share of its range, since a projection rounds there too."""
_LEAST_SHARE = 1e-3
"""Of a row's largest step or slope. It keeps the weights of a projection within bounds."""


@dataclass(frozen=True)
class Constraints:
    """Takes changes in the batch's own shape. Its polytope has a row for each input and time."""

    axis: int
    columns: Tensor
    time: int
    polytope: Polytope

    @classmethod
    def around(cls, rules: RowRules, clean: Tensor, axis: int, width: Tensor) -> "Constraints":
        columns = torch.tensor(rules.constrained, device=clean.device)
        mean, std = (side.to(clean.device)[columns] for side in (rules.mean, rules.std))
        scaled = as_rows(clean, axis)[..., columns].double()
        sizes = scaled.abs() + _OF_THE_WIDTH * as_rows(width, axis)[..., columns]
        values = (scaled * std + mean).flatten(0, 1)
        polytope = rules.polytope(values, sizes.flatten(0, 1), PRECISION)
        return cls(axis, columns, scaled.shape[1], replace(polytope, matrix=polytope.matrix * std))

    def select(self, inputs: Tensor) -> "Constraints":
        rows = torch.arange(len(self.polytope.most), device=self.columns.device)
        own = rows.reshape(-1, self.time)[inputs].flatten()
        return replace(self, polytope=self.polytope.select(own))

    def are_kept(self, delta: Tensor) -> Tensor:
        return ~self.polytope.breached(self._own(delta)).reshape(len(delta), -1).any(1)

    def nearest(self, delta: Tensor, box: Box) -> Tensor:
        found = self.polytope.nearest(self._own(delta), Box(*map(self._own, box)))
        return self._merged(found, delta)

    def legal(self, delta: Tensor, box: Box, increment: Tensor) -> Tensor:
        own = Box(*map(self._own, box))
        return self._merged(self.polytope.legal(self._own(delta), own, self._own(increment)), delta)

    def after_step(self, moved: Tensor, box: Box, step: Tensor, gradient: Tensor) -> Tensor:
        """Project in the metric that turns `gradient` into `step`, both in units of the reach.

        A sign step moves all columns alike. A plain projection would undo that on a face such as
        a + b = 1, and stall there even if a gains far more than b. In this metric the columns that
        gain least give way, and only a true optimum stays where it is.
        """
        low, high, weights = map(self._own, box)
        weights = weights * _shares(self._own(step)) / _shares(self._own(gradient))
        return self._merged(self.polytope.nearest(self._own(moved), Box(low, high, weights)), moved)

    def without(self, values: Tensor) -> Tensor:
        """Set the constrained columns to 0."""
        return values.index_fill(self.axis, self.columns, 0)

    def _own(self, values: Tensor) -> Tensor:
        return as_rows(values, self.axis)[..., self.columns].flatten(0, 1).double()

    def _merged(self, own: Tensor, delta: Tensor) -> Tensor:
        own = own.reshape(len(delta), self.time, -1).to(delta)
        rows = as_rows(delta, self.axis).index_copy(2, self.columns, own)
        return shaped_like(rows, delta, self.axis)


def _shares(values: Tensor) -> Tensor:
    sizes = values.abs()
    return (sizes / sizes.amax(1, keepdim=True)).nan_to_num(0, 0, 0) + _LEAST_SHARE

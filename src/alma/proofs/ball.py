"""An L2 budget, as a further limit on the points of some boxes."""

from dataclasses import dataclass

import torch
from torch import Tensor

_HALVINGS = 30


@dataclass(frozen=True)
class Ball:
    """‖(x − centre) / scale‖₂ ≤ 1 for each box. A value whose scale is 0 is not a part of it."""

    centre: Tensor
    scale: Tensor

    def __getitem__(self, rows: Tensor) -> "Ball":
        return Ball(self.centre[rows], self.scale[rows])

    def as_generators(self, low: Tensor, high: Tensor, moved: Tensor) -> tuple[Tensor, Tensor]:
        """Restate a zonotope whose first generators are the box's, so that those are the ball's.

        Return the shift of its centre, and the rows whose ε lie in the unit ball.
        """
        half = ((high - low) / 2).clamp(min=1e-300)
        slopes = moved[:, : low.shape[1]] * ((self.scale > 0) / half)[..., None]
        shift = (self.centre - (low + high) / 2)[:, None] @ slopes
        return shift[:, 0], slopes * self.scale[..., None]

    def others(self, moved: Tensor) -> Tensor:
        """Return the generators that the ball does not stand for."""
        count = self.scale.shape[1]
        return torch.cat([moved[:, :count] * (self.scale == 0)[..., None], moved[:, count:]], 1)

    def least(self, slopes: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return a floor on slopes · x in both box and ball, and a point that about reaches it.

        It is the Lagrangian dual, which holds for any multiplier.
        """
        pull, corner = slopes.detach() * self.scale.square(), torch.where(slopes > 0, low, high)

        def point_at(multiplier: Tensor) -> tuple[Tensor, Tensor]:
            point = (self.centre - pull / (2 * multiplier)).clamp(low, high)
            point = point.where(self.scale > 0, corner)
            length = ((point - self.centre) / self.scale).where(self.scale > 0, 0).square()
            return point, length.sum(1, keepdim=True) - 1

        usual = (slopes.detach() * self.scale).norm(dim=1, keepdim=True).clamp(min=1e-100)
        below, above = 1e-6 * usual, 1e6 * usual
        for _ in range(_HALVINGS):
            middle = (below * above).sqrt()
            is_outside = point_at(middle)[1] > 0
            below, above = middle.where(is_outside, below), above.where(is_outside, middle)
        point, excess = point_at(above)
        return (slopes * point).sum(1) + (above * excess)[:, 0], point

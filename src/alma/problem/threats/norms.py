"""The norms that a budget is measured in."""

import torch
from torch import Tensor

from alma.rows import row_mean, row_norm, row_sum, spread

_TINY = 1e-30


class LInf:
    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the direction of norm 1 that gains most along `gradient`."""
        return gradient.sign()

    def rescaled(self, gradient: Tensor) -> Tensor:
        """Return `gradient` at about the length of `steepest`, with its proportions kept."""
        return gradient / spread(row_mean(gradient.abs()) + _TINY, gradient)

    def centre(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the point that the allowed perturbations lie around."""
        return (low + high) / 2

    def energy(self, gradient: Tensor) -> Tensor:
        """Return the squares whose root turns `gradient` into `steepest`."""
        return gradient.square()

    def project(self, delta: Tensor, eps: float, low: Tensor, high: Tensor) -> Tensor:
        """Return the nearest point of the ball that lies between `low` and `high`."""
        return torch.minimum(torch.maximum(delta, low), high)


class L2:
    def steepest(self, gradient: Tensor) -> Tensor:
        # Scaled first, because the squares of a vanishing gradient underflow.
        scaled = LInf().rescaled(gradient)
        return scaled / spread(row_norm(scaled) + _TINY, gradient)

    rescaled = steepest

    def centre(self, low: Tensor, high: Tensor) -> Tensor:
        return torch.zeros_like(low)

    def energy(self, gradient: Tensor) -> Tensor:
        return spread(row_sum(gradient.square()), gradient)

    def project(self, delta: Tensor, eps: float, low: Tensor, high: Tensor) -> Tensor:
        # The answer is clamp(t * delta) for the largest t <= 1 that fits. Each round hands the
        # budget that clamping freed to the other entries, and never overshoots.
        scale = (eps / (row_norm(delta) + _TINY)).clamp(max=1)
        for _ in range(3):
            scaled = delta * spread(scale, delta)
            clamped = scaled.clamp(low, high)
            free = scaled == clamped
            left = (eps**2 - row_sum((clamped * ~free).square())).clamp(min=0)
            wanted = (left / (row_sum((delta * free).square()) + _TINY)).sqrt()
            scale = torch.maximum(scale, wanted).clamp(max=1)
        return (delta * spread(scale, delta)).clamp(low, high)


Norm = LInf | L2
NORMS: dict[str, Norm] = {"linf": LInf(), "l2": L2()}

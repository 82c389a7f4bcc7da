"""What the attacker may do: move the input within a norm ball, and within [0, 1]."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from alma.errors import AlmaError, choose
from alma.rows import row_mean, row_norm, row_sum, spread

_TINY = 1e-30


class Norm(Protocol):
    def steepest(self, gradient: Tensor) -> Tensor:
        """Return the direction of norm 1 that gains most along `gradient`."""

    def rescaled(self, gradient: Tensor) -> Tensor:
        """Return `gradient` at about the length of `steepest`, with its proportions kept."""

    def flattened(self, gradient: Tensor, exponent: float) -> Tensor:
        """Return a direction between `steepest`, at exponent 0, and `rescaled`, at 1."""

    def centre(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the point that the allowed perturbations lie around."""

    def energy(self, gradient: Tensor) -> Tensor:
        """Return the squares whose root turns `gradient` into `steepest`."""

    def project(self, delta: Tensor, eps: float, low: Tensor, high: Tensor) -> Tensor:
        """Return the nearest point of the ball that lies between `low` and `high`."""


class LInf:
    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def rescaled(self, gradient: Tensor) -> Tensor:
        return gradient / spread(row_mean(gradient.abs()) + _TINY, gradient)

    def flattened(self, gradient: Tensor, exponent: float) -> Tensor:
        return self.rescaled(gradient.sign() * gradient.abs().pow(exponent))

    def centre(self, low: Tensor, high: Tensor) -> Tensor:
        return (low + high) / 2

    def energy(self, gradient: Tensor) -> Tensor:
        return gradient.square()

    def project(self, delta: Tensor, eps: float, low: Tensor, high: Tensor) -> Tensor:
        return torch.minimum(torch.maximum(delta, low), high)


class L2:
    def steepest(self, gradient: Tensor) -> Tensor:
        # Scaled first, because the squares of a vanishing gradient underflow.
        scaled = LInf().rescaled(gradient)
        return scaled / spread(row_norm(scaled) + _TINY, gradient)

    rescaled = steepest

    def flattened(self, gradient: Tensor, exponent: float) -> Tensor:
        return self.steepest(gradient)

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


NORMS: dict[str, Norm] = {"linf": LInf(), "l2": L2()}


@dataclass(frozen=True)
class Region:
    """The perturbations that one batch allows."""

    norm: Norm
    eps: float
    low: Tensor
    high: Tensor

    def project(self, delta: Tensor) -> Tensor:
        return self.norm.project(delta, self.eps, self.low, self.high)

    def mirror(self, delta: Tensor) -> Tensor:
        """Return the opposite point. For a black pixel, which can only brighten, that is not −δ."""
        return self.project(2 * self.norm.centre(self.low, self.high) - delta)

    def at_full_budget(self, direction: Tensor) -> Tensor:
        pushed = 2 * self.eps * self.norm.steepest(direction.to(self.low))
        return self.project(pushed.expand_as(self.low))

    def random(self, generator: torch.Generator) -> Tensor:
        """Return one random direction for all rows, so that no row depends on its batch."""
        return self.at_full_budget(torch.randn((1, *self.low.shape[1:]), generator=generator))

    def select(self, rows: Tensor) -> "Region":
        return Region(self.norm, self.eps, self.low[rows], self.high[rows])


@dataclass(frozen=True)
class Threat:
    """A budget of `eps` in `norm`. `bounded` data must also stay in [0, 1]."""

    norm: str
    eps: float
    bounded: bool = True

    def __post_init__(self) -> None:
        choose("norm", self.norm, NORMS)
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise AlmaError(f"eps is {self.eps}. Give a finite number, 0 or more, such as 8/255.")
        if self.bounded and self.norm == "linf" and self.eps > 1:
            raise AlmaError(
                f"An L∞ eps of {self.eps:g} exceeds the whole pixel range, 0 to 1: "
                f"did you mean {self.eps:g}/255? For raw numbers, use --value-range none."
            )

    def around(self, clean: Tensor) -> Region:
        if not self.bounded:
            return self.ball(clean)
        low, high = (-clean).clamp(min=-self.eps), (1 - clean).clamp(max=self.eps)
        return Region(NORMS[self.norm], self.eps, low, high)

    def ball(self, like: Tensor) -> Region:
        """Return the ball alone, for a perturbation that many images share."""
        high = torch.full_like(like, self.eps)
        return Region(NORMS[self.norm], self.eps, -high, high)

    def apply(self, clean: Tensor, delta: Tensor) -> Tensor:
        """Return `clean + delta`, inside the budget and the range exactly, rounding included."""
        exact = clean.double()
        # The margin covers the rounding of whoever sums the squares again in float32.
        threat = (
            Threat(self.norm, self.eps * (1 - 2e-6), self.bounded) if self.norm == "l2" else self
        )
        allowed = threat.around(exact).project(delta.double().nan_to_num().expand_as(exact))
        moved = (exact + allowed).to(clean.dtype)
        overshot = (moved.double() - exact).abs() > allowed.abs()
        return torch.where(overshot, torch.nextafter(moved, clean), moved)

"""What the attacker may do: move the input within a norm ball, and within [0, 1]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor

from alma.errors import AlmaError, choose
from alma.threats.norms import NORMS, Norm


@dataclass(frozen=True)
class Threat:
    """A budget of `eps`. To allow less, override `project` and `direction`."""

    eps: float
    norm: Annotated[str, "linf or l2."] = "linf"
    bounded: bool = True
    """Whether the data must also stay in [0, 1]."""

    def __post_init__(self) -> None:
        choose("norm", self.norm, NORMS)
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise AlmaError(f"eps is {self.eps}. Give a finite number, 0 or more, such as 8/255.")
        if self.bounded and self.norm == "linf" and self.eps > 1:
            raise AlmaError(
                f"An L∞ eps of {self.eps:g} exceeds the whole pixel range, 0 to 1: "
                f"did you mean {self.eps:g}/255? For raw numbers, use --value-range none."
            )

    def project(self, change: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Return the nearest legal change. Each value must stay between `low` and `high`."""
        return NORMS[self.norm].project(change, self.eps, low, high)

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the part of `gradient` that a legal change can follow."""
        return gradient

    def around(self, clean: Tensor, indices: Sequence[int]) -> "Region":
        if not self.bounded:
            return self.shared(clean)
        return Region(self, (-clean).clamp(min=-self.eps), (1 - clean).clamp(max=self.eps))

    def shared(self, like: Tensor) -> "Region":
        """Return the ball alone, for a perturbation that many inputs share."""
        high = torch.full_like(like, self.eps)
        return Region(self, -high, high)

    def apply(self, clean: Tensor, indices: Sequence[int], delta: Tensor) -> Tensor:
        """Return `clean + delta`, inside the budget and the range exactly, rounding included."""
        exact = clean.double()
        # The margin covers the rounding of whoever sums the squares again in float32.
        threat = replace(self, eps=self.eps * (1 - 2e-6)) if self.norm == "l2" else self
        wanted = delta.to(exact).nan_to_num().expand_as(exact)
        allowed = threat.around(exact, indices).project(wanted)
        moved = (exact + allowed).to(clean.dtype)
        overshot = (moved.double() - exact).abs() > allowed.abs()
        return torch.where(overshot, torch.nextafter(moved, clean), moved)


@dataclass(frozen=True)
class Region:
    """The perturbations that a threat allows to one batch."""

    threat: Threat
    low: Tensor
    high: Tensor

    @property
    def norm(self) -> Norm:
        return NORMS[self.threat.norm]

    @property
    def eps(self) -> float:
        return self.threat.eps

    def project(self, delta: Tensor) -> Tensor:
        return self.threat.project(delta, self.low, self.high)

    def mirror(self, delta: Tensor) -> Tensor:
        """Return the opposite point. For a black pixel, which can only brighten, that is not −δ."""
        return self.project(2 * self.norm.centre(self.low, self.high) - delta)

    def at_full_budget(self, direction: Tensor) -> Tensor:
        pushed = 2 * self.eps * self.norm.steepest(self.threat.direction(direction.to(self.low)))
        return self.project(pushed.expand_as(self.low))

    def random(self, generator: torch.Generator) -> Tensor:
        """Return one random direction for all rows, so that no row depends on its batch."""
        return self.at_full_budget(torch.randn((1, *self.low.shape[1:]), generator=generator))

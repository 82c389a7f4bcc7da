"""What the attacker may do to an input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from alma.errors import AlmaError, choose, require_positive
from alma.problem.threats.limits import as_bounds, as_sizes, check_shape, for_batch, tolerance_for
from alma.problem.threats.norms import NORMS
from alma.problem.threats.region import Region
from alma.problem.threats.through import passage

_LARGEST_EPS = 1e15
"""Sums of the squares of larger changes overflow in float32."""


@dataclass(frozen=True)
class Threat:
    """A budget of `eps`, and limits on it. To allow less, override `project` and `direction`.

    A tensor among the limits broadcasts against one input, or against all.
    """

    eps: float
    norm: Annotated[str, "linf or l2."] = "linf"
    bounded: bool = True
    """Whether the data must also stay in [0, 1]."""
    tolerance: Annotated[Any, "Each value's multiple of eps, or a mask file. 0 freezes it."] = None
    bounds: Annotated[Any, "Each value's low and high, widened to its clean value."] = None
    increment: Annotated[Any, "Values change by whole multiples of this, where above 0."] = None
    max_changed: Annotated[int | None, "Change at most so many columns, or pixels."] = None
    column_axis: Annotated[int | None, "The axis of a window that holds its columns."] = None
    through: Annotated[Any, "Pass inputs through jpeg:75, resize:0.5 or a function first."] = None
    smallest: Annotated[bool, "Find the least eps at which each input succeeds."] = False

    def __post_init__(self) -> None:
        choose("norm", self.norm, NORMS)
        require_positive("max_changed", self.max_changed)
        if not (0 <= self.eps <= _LARGEST_EPS or self.eps == math.inf):
            raise AlmaError(
                f"eps is {self.eps:g}. Give 0 or more, up to {_LARGEST_EPS:g}, such as 8/255."
            )
        for name in ("tolerance", "increment"):
            # A mask that is computed for each batch must be a dataclass. A plain function is not
            # accepted, since a resumed run could identify it only by its name.
            if (given := getattr(self, name)) is not None and not is_dataclass(given):
                object.__setattr__(self, name, as_sizes(name, given))
        passage(self.through)
        if self.bounds is not None:
            object.__setattr__(self, "bounds", as_bounds(self.bounds))
        pixels = self.bounded and self.norm == "linf" and self.tolerance is None
        if pixels and 1 < self.eps < math.inf:
            raise AlmaError(
                f"An L∞ eps of {self.eps:g} exceeds the whole pixel range, 0 to 1: "
                f"did you mean {self.eps:g}/255? For raw numbers, use --value-range none."
            )

    @property
    def is_ball(self) -> bool:
        """Whether eps and the range of pixels are the only limits."""
        limits = (self.tolerance, self.bounds, self.increment, self.max_changed)
        return self.eps < math.inf and all(limit is None for limit in limits)

    def check(self, whole: Sequence[int]) -> None:
        """Refuse limits that do not fit data of this shape, whose first axis counts the inputs."""
        bounds = [("bounds", side) for side in self.bounds or ()]
        for name, limit in [("tolerance", self.tolerance), ("increment", self.increment), *bounds]:
            if isinstance(limit, Tensor):
                check_shape(name, limit, whole)
        if self.column_axis is not None and not 1 - len(whole) <= self.column_axis < len(whole) - 1:
            raise AlmaError(f"column_axis must be an axis of one input, {tuple(whole[1:])}.")

    def project(self, change: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Return the nearest legal change. Each value must stay between `low` and `high`."""
        return NORMS[self.norm].project(change, self.eps, low, high)

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the part of `gradient` that a legal change can follow."""
        return gradient

    def around(self, clean: Tensor, indices: Sequence[int]) -> Region:
        low, high = self._range(clean, indices)
        return self._region(clean, indices, (clean - low).clamp(min=0), (high - clean).clamp(min=0))

    def shared(self, like: Tensor) -> Region:
        """Return the region of a perturbation that many inputs share, and each cuts to its own."""
        low, high = self._range(like, None)
        room = high - low if math.isinf(self.eps) else torch.full_like(like, math.inf)
        return self._region(like, None, room, room)

    def apply(self, clean: Tensor, indices: Sequence[int] | None, delta: Tensor) -> Tensor:
        """Return `clean + delta`, inside every limit exactly, rounding included.

        With no `indices`, the limits are those of a shared perturbation.
        """
        exact = clean.double()
        # The margin covers the rounding of whoever sums the squares again in float32.
        threat = replace(self, eps=self.eps * (1 - 2e-6)) if self.norm == "l2" else self
        region = threat.shared(exact) if indices is None else threat.around(exact, indices)
        allowed = region.legal(delta.to(exact).nan_to_num().expand_as(exact))
        moved = (exact + allowed).to(clean.dtype)
        overshot = (moved.double() - exact).abs() > allowed.abs()
        return torch.where(overshot, torch.nextafter(moved, clean), moved)

    def _range(self, like: Tensor, indices: Sequence[int] | None) -> tuple[Tensor, Tensor]:
        ends = (0.0, 1.0) if self.bounded else (-math.inf, math.inf)
        if self.bounds is None:
            return like.new_tensor(ends[0]), like.new_tensor(ends[1])
        low, high = self.bounds
        sides = -for_batch(-low, like, indices), for_batch(high, like, indices)
        return sides[0].clamp(*ends), sides[1].clamp(*ends)

    def _region(
        self, like: Tensor, indices: Sequence[int] | None, down: Tensor, up: Tensor
    ) -> Region:
        if self.is_ball:
            return Region(self, -down.clamp(max=self.eps), up.clamp(max=self.eps))
        tolerance = tolerance_for(self.tolerance, like, indices)
        reach = torch.where(tolerance > 0, self.eps * tolerance, 0)
        low, high = -down.minimum(reach), up.minimum(reach)
        if math.isinf(self.eps) and (high - low).isinf().any():
            raise AlmaError(
                "eps is infinite, and so is the range of a value that may change. Give finite "
                "bounds for each (low and high in --columns), or a finite eps."
            )
        region = Region(self, low, high, tolerance, max_changed=self.max_changed)
        if self.increment is None or not self.increment.any():
            return region
        increment = for_batch(self.increment, like, indices)
        slack = 2 * torch.finfo(torch.float32).eps * (like.abs() + high - low)
        return replace(region, increment=increment, slack=slack.minimum(increment / 100))

"""What the attacker may do to an input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from alma.errors import AlmaError, choose, require_positive
from alma.problem.threats.constraints import Constraints
from alma.problem.threats.feasible_region import FeasibleRegion
from alma.problem.threats.limits import (
    as_bounds,
    as_signs,
    as_sizes,
    check_shape,
    for_batch,
    tolerance_for,
)
from alma.problem.threats.linear_rules import as_constraints
from alma.problem.threats.norms import NORMS
from alma.problem.threats.region import Region
from alma.problem.threats.row_rules import RowRules, as_category, row_rules
from alma.problem.threats.swaps import Swaps
from alma.problem.threats.through import passage
from alma.problem.threats.units import Units

_LARGEST_EPS = 1e15
"""Sums of the squares of larger changes overflow in float32."""
NOT_UNIVERSAL = (
    "Which change keeps a category or a constraint depends on the row, so no one change suits all. "
    "Leave out universal."
)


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
    only: Annotated[Any, "up or down: the one way to move, for all values or for each."] = None
    category: Annotated[Any, "A name for each column. Those that share one are one-hot."] = None
    constraints: Annotated[list[str] | None, "A linear rule for each row: 'a + b <= 1'."] = None
    units: Units | None = field(default=None, compare=False, repr=False)
    """Those of a table, in which its categories and constraints are stated."""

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
        readers = {"only": as_signs, "category": as_category, "constraints": as_constraints}
        for name, read in readers.items():
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, read(given))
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
        limits = (self.tolerance, self.bounds, self.increment, self.max_changed, self.only)
        is_free = all(limit is None for limit in limits) and not self.has_row_rules
        return self.eps < math.inf and is_free

    @property
    def has_row_rules(self) -> bool:
        return self.category is not None or self.constraints is not None

    @property
    def allows_nothing(self) -> bool:
        """A swap of category ignores eps, and is all that an eps of 0 leaves."""
        return self.eps == 0 and self.category is None

    def axis_in(self, batch: Tensor) -> int:
        """Return the axis of a batch of rows or windows that holds the columns."""
        return range(1, batch.ndim)[-1 if self.column_axis is None else self.column_axis]

    def rules_for(self, batch: Tensor) -> RowRules:
        units = self.units or Units.plain(batch.shape[self.axis_in(batch)])
        return row_rules(self.category, tuple(self.constraints or ()), units)

    def check(self, whole: Sequence[int]) -> None:
        """Refuse limits that do not fit data of this shape, whose first axis counts the inputs."""
        bounds = [("bounds", side) for side in self.bounds or ()]
        limits = [(name, getattr(self, name)) for name in ("tolerance", "increment", "only")]
        for name, limit in [*limits, *bounds]:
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
        if self.has_row_rules:
            raise AlmaError(NOT_UNIVERSAL)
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
        return region.exactly(torch.where(overshot, torch.nextafter(moved, clean), moved), allowed)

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
        if self.only is not None:
            down = down.where(for_batch(self.only <= 0, like, indices) > 0, 0)
            up = up.where(for_batch(self.only >= 0, like, indices) > 0, 0)
        if not self.has_row_rules:
            return self._limited(like, indices, down, up, tolerance)
        return self._feasible(like, indices, down, up, tolerance)

    def _feasible(
        self,
        like: Tensor,
        indices: Sequence[int] | None,
        down: Tensor,
        up: Tensor,
        tolerance: Tensor,
    ) -> Region:
        rules, axis = self.rules_for(like), self.axis_in(like)
        swaps = constraints = None
        if rules.categories:
            is_free = tolerance > 0
            swaps = Swaps.around(rules, like, axis, down.where(is_free, 0), up.where(is_free, 0))
            tolerance = swaps.without(tolerance)
        region = self._limited(like, indices, down, up, tolerance)
        if swaps and region.increment is not None:
            region = replace(region, increment=swaps.without(region.increment))
        if rules.constraints:
            constraints = Constraints.around(rules, like, axis, region.high - region.low)
        return FeasibleRegion(**vars(region), swaps=swaps, constraints=constraints)

    def _limited(
        self,
        like: Tensor,
        indices: Sequence[int] | None,
        down: Tensor,
        up: Tensor,
        tolerance: Tensor,
    ) -> Region:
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

"""The changes that a threat allows to one batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from alma.problem.threats.norms import NORMS, Norm
from alma.rows import row_max, row_norm, row_sum, spread

if TYPE_CHECKING:
    from alma.problem.threats.threat import Threat

_FEW_LEVELS = 8


@dataclass(frozen=True)
class Region:
    """`project` keeps to the ball and the box. `legal` adds the rules that are not convex."""

    threat: "Threat"
    low: Tensor
    high: Tensor
    tolerance: Tensor | None = None
    increment: Tensor | None = None
    slack: Tensor | None = None
    """How far the rounding of the inputs may have moved `low` and `high`."""
    max_changed: int | None = None

    @property
    def norm(self) -> Norm:
        return NORMS["linf" if math.isinf(self.threat.eps) else self.threat.norm]

    @property
    def is_discrete(self) -> bool:
        return self.increment is not None or self.max_changed is not None

    @property
    def can_move(self) -> bool:
        return bool((self.box[1] > self.box[0]).any())

    @cached_property
    def reach(self) -> Tensor | float:
        """The length of a full step, for each value where they differ."""
        if self.tolerance is None:
            return self.threat.eps
        if self.norm is NORMS["l2"]:
            return self.threat.eps * self.tolerance * (self.box[1] > self.box[0])
        return (self.box[1] - self.box[0]) / 2

    @cached_property
    def coarse(self) -> Tensor | None:
        """Which values have so few levels that rounding one moves it far."""
        if self.increment is None:
            return None
        return self.increment * _FEW_LEVELS > self.high - self.low

    @cached_property
    def free_once_rounded(self) -> Tensor:
        """Which values go on moving once the coarse ones are rounded. If all are coarse, all."""
        assert self.coarse is not None
        others = row_max(~self.coarse & (self.high > self.low))
        return ~(self.coarse & spread(others, self.coarse))

    def followed(self, gradient: Tensor) -> Tensor:
        """Return the gradient that a step may follow, with each value in units of its reach."""
        gradient = self.threat.direction(gradient)
        return gradient if self.tolerance is None else gradient * self.reach

    def in_reaches(self, delta: Tensor) -> Tensor:
        """Divide a change by each value's `reach`, to compare it with a `followed` gradient.

        Without a `tolerance`, all values have the same reach, and the change is returned as it is.
        """
        return delta if self.tolerance is None else (delta / self.reach).nan_to_num(0, 0, 0)

    def project(self, delta: Tensor) -> Tensor:
        low, high = self.box
        if self.tolerance is None or self.norm is NORMS["linf"]:
            return self.threat.project(delta, low, high)
        unit = self._unit
        return (self.threat.project(delta / unit, low / unit, high / unit) * unit).clamp(low, high)

    def steered(self, delta: Tensor, moved: Tensor, gradient: Tensor) -> Tensor:
        """Return where a step from `delta` to `moved` ends, if constraints turn it aside."""
        return moved

    def shrunk(self, delta: Tensor, share: float) -> Tensor:
        """Return a share of a change. Its swaps of category, which ignore eps, stay whole."""
        return share * delta

    def exactly(self, moved: Tensor, delta: Tensor) -> Tensor:
        """Mend the rounding of `moved`, which is the clean batch plus a legal `delta`."""
        return moved

    def legal(self, delta: Tensor) -> Tensor:
        if self.max_changed is not None:
            delta = delta * self.leading(self.by_column(self.project(delta).square()))
        delta = self.project(delta)
        if self.increment is None:
            return delta
        nearest = self._whole(delta, torch.round)
        if self.norm is NORMS["linf"]:
            return nearest
        fits = spread(self.size_of(nearest) <= self.threat.eps, delta)
        return torch.where(fits, nearest, self._whole(delta, torch.trunc))

    def allows(self, delta: Tensor) -> Tensor:
        """Tell which rows of a projected change also keep the discrete rules."""
        kept = torch.ones(len(delta), dtype=torch.bool, device=delta.device)
        if self.increment is not None:
            kept &= row_max((self._whole(delta, torch.round) - delta).abs()) == 0
        if self.max_changed is not None:
            kept &= row_sum(self.by_column(delta.abs()) > 0) <= self.max_changed
        return kept

    def size_of(self, delta: Tensor) -> Tensor:
        """Return the least eps that allows each row's change."""
        scaled = delta if self.tolerance is None else delta / self._unit
        return row_norm(scaled) if self.threat.norm == "l2" else row_max(scaled.abs())

    def mirror(self, delta: Tensor) -> Tensor:
        """Return the opposite point. For a black pixel, which can only brighten, that is not −δ."""
        return self.project(2 * self.norm.centre(*self.box) - delta)

    def at_full_budget(self, direction: Tensor) -> Tensor:
        direction = self.threat.direction(direction.to(self.low))
        if self.max_changed is not None:
            movable = direction * (self.box[1] > self.box[0])
            direction = direction * self.leading(self.by_column(movable.square()))
        return self.legal((2 * self.reach * self.norm.steepest(direction)).expand_as(self.low))

    def random(self, generator: torch.Generator) -> Tensor:
        """Return one random direction for all rows, so that no row depends on its batch."""
        return self.at_full_budget(torch.randn((1, *self.low.shape[1:]), generator=generator))

    def by_column(self, values: Tensor) -> Tensor:
        """Sum over each column: a value of a row, a sensor over a window, or a picture's pixel."""
        axis, axes = self.threat.column_axis, range(1, values.ndim)
        if axis is None and values.ndim > 3:
            return values.sum(1, keepdim=True)
        others = [other for other in axes if other != axes[-1 if axis is None else axis]]
        return values.sum(others, keepdim=True) if others else values

    def leading(self, merits: Tensor, count: int | None = None) -> Tensor:
        """Mark each row's `count` columns of most merit. The default is as many as may change."""
        order = merits.flatten(1).argsort(dim=1, descending=True, stable=True)
        marks = torch.zeros_like(order, dtype=torch.bool)
        return marks.scatter(1, order[:, : count or self.max_changed], True).reshape(merits.shape)

    def only(self, columns: Tensor) -> "Region":
        """Freeze all but the marked columns. The caller must mark at most `max_changed`."""
        low, high = self.low * columns, self.high * columns
        return replace(self, low=low, high=high, max_changed=None)

    def settled_on(self, delta: Tensor) -> "Region":
        """Where only some columns may change, freeze all but those that `delta` moves most."""
        return self.only(self.leading(self.by_column(delta.square()))) if self.max_changed else self

    def within(self, radii: Tensor) -> "Region":
        """Give each row an eps of its own, no larger than the threat's."""
        reach = spread(radii, self.low) * (1 if self.tolerance is None else self.tolerance)
        reach, threat = reach.to(self.low).expand_as(self.low), replace(self.threat, eps=1.0)
        low, high = self.low.maximum(-reach), self.high.minimum(reach)
        return replace(self, threat=threat, low=low, high=high, tolerance=reach)

    def select(self, rows: Tensor) -> "Region":
        parts = {name: getattr(self, name) for name in self.__dataclass_fields__}
        picked: dict[str, Any] = {k: v[rows] for k, v in parts.items() if isinstance(v, Tensor)}
        return replace(self, **picked)

    @cached_property
    def _unit(self) -> Tensor:
        assert self.tolerance is not None
        return torch.where(self.tolerance > 0, self.tolerance, 1)

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """`low` and `high`, drawn in to whole increments."""
        if self.increment is None or self.slack is None:
            return self.low, self.high
        step = self.increment
        low, high = (
            torch.where(step > 0, ((side + self.slack) / step).floor() * step, side).minimum(side)
            for side in (-self.low, self.high)
        )
        return -low, high

    def _whole(self, delta: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        assert self.increment is not None
        whole = (rounding(delta / self.increment) * self.increment).clamp(*self.box)
        return torch.where(self.increment > 0, whole, delta)

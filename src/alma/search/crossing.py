"""Push inputs over a switch, and search on the far side without falling back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.gradients.gates import Gates
from alma.gradients.switches import Route, lead_along
from alma.rows import generator_for, row_sum, spread
from alma.search.batch import Batch, PerInput
from alma.search.losses import Loss
from alma.search.optimizers import Best, climb
from alma.search.step_sizes import DIRECTED
from alma.threats.region import Region

Guide = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a perturbation to the margin that must stay positive, and that margin's gradient."""

_SIZES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1, 0.05)
"""The steps of a climb on a margin after its first, in multiples of eps."""
_HOPELESS = 2.5
"""A row is given up if this many times the reach that its gradient promises would not do."""
_HALVINGS = 8
"""Places a jump to within 0.4 % of the way, at one pass each."""
_JUMP = 0.1
"""The share of a point's gain that must come at once, on the way to it, to count as a switch."""


class Crossing(NamedTuple):
    delta: Tensor
    over: Tensor
    """Which rows have flipped more of the switch than their clean inputs do."""
    normal: Tensor


def cross(gates: Gates, routes: Sequence[Route], batch: PerInput) -> Crossing:
    """Climb each row's lead as far as it goes. Routes may differ if all join exact switches."""
    region, route = batch.region, routes[0]

    def lead(rows: Tensor, delta: Tensor) -> tuple[Tensor, ...]:
        indices = [batch.indices[row] for row in rows.tolist()]
        own = [routes[row] for row in rows.tolist()]
        return lead_along(gates, own, batch.inputs[rows] + delta, indices)

    rows = torch.arange(len(batch.inputs), device=batch.inputs.device)
    # A faint change, since a margin such as a variance may have no gradient at the input itself.
    faint = 1e-4 * region.random(generator_for("crossing"))
    value, normal, before = lead(rows, faint)
    point, count, delta = region.at_full_budget(normal), before.clone(), torch.zeros_like(faint)
    gradient, single = normal.clone(), route[0].exact and len(route) == 1
    reach = row_sum(normal * point)
    hopeful = (reach > 0) & (before == 0 if route[0].exact else True)
    rows = rows[hopeful & (value + _HOPELESS * reach > 0) if single else hopeful]
    for size in _SIZES:
        if not len(rows):
            break
        now, gradient[rows], flipped = lead(rows, point[rows])
        gained = now - value[rows]
        better = rows[gained > 0]
        delta[better], normal[better] = point[better], gradient[better]
        value[better], count[better] = now[gained > 0], flipped[gained > 0]
        step = size * region.reach * region.norm.steepest(region.followed(gradient))
        point, last = region.legal(point + step), point
        rows = rows[row_sum(gradient * (point - last))[rows] > 0.01 * reach[rows]]
    return Crossing(delta, count > before if route[0].gate.kind != "number" else value > 0, normal)


def along_routes(gates: Gates, routes: Sequence[Route], batch: PerInput) -> Guide:
    return lambda delta: lead_along(gates, routes, batch.inputs + delta, batch.indices)[:2]


@dataclass
class Threshold:
    """A switch whose margin we cannot read, taken to be a plane that crosses the way to a point."""

    normal: Tensor
    level: Tensor
    far: Tensor
    jump: Tensor
    """How much the gain rises there. Where that is 0, there is no switch to hold."""

    @classmethod
    def before(cls, batch: Batch, point: Tensor, normal: Tensor) -> "Threshold":
        """Find the largest jump in gain between the clean input and `point`, by bisection."""
        low, high = point.new_zeros(len(point)), point.new_ones(len(point))
        near, whole = batch.judge(torch.zeros_like(point)), batch.judge(point)
        far = whole
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            gain = batch.judge(spread(middle, point) * point)
            first = (gain - near).abs() > (far - gain).abs()
            high, far = middle.where(first, high), gain.where(first, far)
            low, near = low.where(first, middle), near.where(first, gain)
        jump, end = (far - near).abs(), row_sum(normal * point)
        jump = jump.where(jump > _JUMP * whole.abs(), 0)
        return cls(normal, (high * end).where(jump > 0, -math.inf), end, jump)

    def __call__(self, delta: Tensor) -> tuple[Tensor, Tensor]:
        return row_sum(self.normal * delta) - self.level, self.normal

    def fell(self, loss: Tensor) -> None:
        """Move the plane out for the rows that have lost so much gain that they must be back."""
        back = (self.jump > 0) & (loss > 0.3 * self.jump)
        self.level = (self.level + 0.05 * (self.far - self.level)).where(back, self.level)


@dataclass
class HeldSteps:
    """Sign steps, each leaning towards a margin's gradient just enough to keep it positive."""

    guide: Guide
    first: float = 2.0
    _velocity: Tensor | float = field(default=0.0, init=False)
    _expected: Tensor | None = field(default=None, init=False)

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        margin, normal = self.guide(delta)
        own, norm = region.norm.rescaled(gradient), region.norm
        # The near side's gradient says little about the far side.
        back = spread(margin < 0, own) & (done > 0)
        self._velocity = 0.5 * done * self._velocity + own * torch.where(back, 0.1, 1)
        wish, lean = norm.rescaled(self._velocity), norm.rescaled(region.followed(normal))
        size = (0.02 + self.first * (1 + math.cos(math.pi * done)) / 2) * region.reach
        # A curved margin falls short of its tangent by about as much as it did a step ago.
        safety = 2e-3 * row_sum(normal.abs() * (region.high - region.low)) / 2
        if region.threat.norm == "l2":
            safety = 2e-3 * row_sum(normal * norm.steepest(normal) * region.reach)
        if self._expected is not None:
            safety = safety + 1.2 * (self._expected - margin).nan_to_num(0, 0, 0).clamp(min=0)

        def leaning(share: Tensor) -> tuple[Tensor, Tensor]:
            direction = norm.steepest(wish.lerp(lean, spread(share, wish)))
            point = region.project(delta + size * direction)
            return point, margin + row_sum(normal * (point - delta))

        low, high = torch.zeros_like(margin), torch.ones_like(margin)
        for _ in range(_HALVINGS + 2):
            middle = (low + high) / 2
            holds = leaning(middle)[1] >= safety
            low, high = low.where(holds, middle), middle.where(holds, high)
        point, self._expected = leaning(high.where(low > 0, 0))
        return point


def climb_held(batch: Batch, loss: Loss, guide: Guide, start: Tensor, steps: int) -> Best:
    """Climb `loss` from `start`, on the side of the switch where `guide` is positive."""
    region, best = batch.region.settled_on(start), start.new_full((len(start),), -math.inf)
    batch = batch.within(region)  # also a copy, so that earlier climbs do not change its draws

    def slope(delta: Tensor, done: float) -> tuple[Tensor | None, Tensor]:
        nonlocal best
        gain, gradient = batch.slope(delta, loss, Relaxation.even(delta, 2.5 - 1.5 * done), False)
        if gain is not None and isinstance(guide, Threshold):
            guide.fell((best - gain).where(gain.isfinite(), 0))
            best = best.maximum(gain)
        return gain, gradient

    # A goal with a direction has its best point inside the region, and long steps overshoot it.
    optimizer = HeldSteps(guide, 0.7 if loss.steps is DIRECTED else 2.0)
    return climb(slope, batch.judge, region, start, optimizer, steps)

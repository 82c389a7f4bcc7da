"""Push inputs over a switch, and go on climbing without flipping it back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients.branches import Branches
from alma.gradients.switches import Route, lead_along
from alma.problem.threats.region import Region
from alma.rows import generator_for, row_sum, spread
from alma.search.batch import Batch, PerInput

Guide = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a perturbation to the margin that must stay positive, and that margin's gradient."""

_HOPELESS = 2.5
"""A row is given up if its distance to the switch is over this many times what a linear estimate
says that the whole budget can cover."""
HALVINGS = 8
"""The rounds of each bisection. They locate a jump to within 0.4 % of the interval."""
_JUMP = 0.1
"""The share of a point's gain that must come at once, on the way to it, to count as a switch."""


class Crossing(NamedTuple):
    delta: Tensor
    over: Tensor
    """Which rows have flipped more of the switch than their clean inputs do."""
    normal: Tensor
    on_the_way: Tensor
    """The rows that more passes might still have taken over."""


def cross(branches: Branches, routes: Sequence[Route], batch: PerInput, passes: int) -> Crossing:
    """Push each row towards flipping the switches of its route, in at most `passes` passes.

    The rows may have different routes only if each consists of several `exact` switches.
    """
    region, route = batch.region, routes[0]

    def lead(rows: Tensor, delta: Tensor) -> tuple[Tensor, ...]:
        indices = [batch.indices[row] for row in rows.tolist()]
        own = [routes[row] for row in rows.tolist()]
        return lead_along(branches, own, batch.inputs[rows] + delta, indices)

    rows = torch.arange(len(batch.inputs), device=batch.inputs.device)
    # A faint change, since a margin such as a variance may have no gradient at the input itself.
    faint = 1e-4 * region.random(generator_for("crossing"))
    value, normal, before = lead(rows, faint)
    at_first = value.clone()
    point, count, delta = region.at_full_budget(normal), before.clone(), torch.zeros_like(faint)
    gradient, single = normal.clone(), route[0].exact and len(route) == 1
    reach = row_sum(normal * point)
    hopeful = (reach > 0) & (before == 0 if route[0].exact else True)
    rows = rows[hopeful & (value + _HOPELESS * reach > 0) if single else hopeful]
    for taken in range(passes - 1):
        if not len(rows):
            break
        now, gradient[rows], flipped = lead(rows, point[rows])
        gained = now - value[rows]
        better = rows[gained > 0]
        delta[better], normal[better] = point[better], gradient[better]
        value[better], count[better] = now[gained > 0], flipped[gained > 0]
        step = 0.65**taken * region.reach * region.norm.steepest(region.followed(gradient))
        point, last = region.legal(point + step), point
        rows = rows[row_sum(gradient * (point - last))[rows] > 0.01 * reach[rows]]
    # The threshold on a rounded or exported number is unknown, so any rise may have passed it.
    over = value > at_first if route[0].branch.kind == "number" else count > before
    return Crossing(delta, over, normal, rows[~over[rows]])


def along_routes(branches: Branches, routes: Sequence[Route], batch: PerInput) -> Guide:
    return lambda delta: lead_along(branches, routes, batch.inputs + delta, batch.indices)[:2]


@dataclass(frozen=True)
class Plane:
    """A linear stand-in for a switch with no single margin to read: `normal` · δ = `level`."""

    normal: Tensor
    level: Tensor
    """−∞ where the gain does not jump, so that there is no switch to hold."""

    @classmethod
    def before(cls, batch: Batch, point: Tensor, gain: Tensor, normal: Tensor) -> "Plane":
        """Find the largest jump in gain between the clean input and `point`, by bisection."""
        low, high = point.new_zeros(len(point)), point.new_ones(len(point))
        near, far = torch.zeros_like(gain), gain
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            between = batch.judge(spread(middle, point) * point)
            first = (between - near).abs() > (far - between).abs()
            high, far = middle.where(first, high), between.where(first, far)
            low, near = low.where(first, middle), near.where(first, between)
        jumps = (far - near).abs() > _JUMP * gain.abs()
        return cls(normal, (high * row_sum(normal * point)).where(jumps, -math.inf))

    @classmethod
    def joined(cls, planes: Sequence["Plane"]) -> "Plane":
        return cls(torch.cat([p.normal for p in planes]), torch.cat([p.level for p in planes]))

    def select(self, rows: Tensor) -> "Plane":
        return Plane(self.normal[rows], self.level[rows])

    def __call__(self, delta: Tensor) -> tuple[Tensor, Tensor]:
        return row_sum(self.normal * delta) - self.level, self.normal


@dataclass
class HeldSteps:
    """Sign steps that keep a switch flipped.

    Each mixes the loss's gradient with just enough of the margin's to keep that margin positive.
    """

    guide: Guide
    scale: float = 1.0
    _velocity: Tensor | float = field(default=0.0, init=False)
    _expected: Tensor | None = field(default=None, init=False)

    def step(self, region: Region, delta: Tensor, gradient: Tensor, done: float) -> Tensor:
        margin, normal = self.guide(delta)
        own, norm = region.norm.rescaled(gradient), region.norm
        # A row that has fallen back over the switch has a misleading gradient, which counts less.
        back = spread(margin < 0, own) & (done > 0)
        self._velocity = 0.5 * done * self._velocity + own * torch.where(back, 0.1, 1)
        wish, lean = norm.rescaled(self._velocity), norm.rescaled(region.followed(normal))
        size = (0.02 + self.scale * (1 + math.cos(math.pi * done))) * region.reach
        # Aim a little above zero. The margin is not linear, so also allow for the amount by which
        # the last step's linear prediction was too high.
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
        for _ in range(HALVINGS + 2):
            middle = (low + high) / 2
            holds = leaning(middle)[1] >= safety
            low, high = low.where(holds, middle), middle.where(holds, high)
        point, self._expected = leaning(high.where(low > 0, 0))
        return point

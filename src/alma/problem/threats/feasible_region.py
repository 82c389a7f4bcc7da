"""A region whose rows also keep one-hot categories and linear constraints."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.problem.threats.constraints import Constraints
from alma.problem.threats.norms import NORMS
from alma.problem.threats.polytope import Box
from alma.problem.threats.region import Region
from alma.problem.threats.swaps import Swaps
from alma.rows import row_sum, spread


@dataclass(frozen=True)
class FeasibleRegion(Region):
    """A category's members lie outside the box and the ball, and their reach is 0.

    So no step moves them, and a change carries its swaps through a climb.
    """

    swaps: Swaps | None = None
    constraints: Constraints | None = None

    @property
    def is_discrete(self) -> bool:
        return True

    @property
    def can_swap(self) -> bool:
        return self.swaps is not None and bool((self.swaps.allowed.sum(-1) > 1).any())

    @property
    def can_move(self) -> bool:
        return self.can_swap or super().can_move

    def swaps_in(self, delta: Tensor) -> Tensor:
        """Return the part of a change that swaps categories, which lies outside the box."""
        if self.swaps is None:
            return torch.zeros_like(delta)
        return self.swaps.change(self.swaps.chosen(delta), delta)

    def shrunk(self, delta: Tensor, share: float) -> Tensor:
        return share * self._numeric(delta) + self.swaps_in(delta)

    def project(self, delta: Tensor) -> Tensor:
        swapped = self.swaps_in(delta)
        inside = super().project(self._numeric(delta)) + swapped
        if self.constraints is None or self.constraints.are_kept(inside).all():
            return inside
        inside = self.constraints.nearest(inside, self._box_with(swapped))
        return super().project(self._numeric(inside)) + swapped

    def steered(self, delta: Tensor, moved: Tensor, gradient: Tensor) -> Tensor:
        if self.constraints is None:
            return moved
        box, step = self._box_with(self.swaps_in(moved)), self.in_reaches(moved - delta)
        return self.constraints.after_step(moved, box, step, gradient)

    def legal(self, delta: Tensor) -> Tensor:
        if self.max_changed is not None:
            return self.settled_on(self.project(delta)).legal(delta)
        delta = super().legal(delta)
        if self.constraints is None or self.constraints.are_kept(delta).all():
            return delta
        box = self._box_with(self.swaps_in(delta))
        mended = self._mended(delta, box)
        if self.norm is NORMS["linf"]:
            return mended
        mended = self._with_room_made(mended)
        # A change that only shrinks stays in the ball.
        low, high = box.low.maximum(delta.clamp(max=0)), box.high.minimum(delta.clamp(min=0))
        fits = spread(self.size_of(mended) <= self.threat.eps, delta)
        return mended.where(fits, self._mended(delta, Box(low, high, box.weights)))

    def allows(self, delta: Tensor) -> Tensor:
        kept = super().allows(delta)
        if self.constraints is not None:
            kept &= self.constraints.are_kept(delta)
        if self.swaps is not None:
            kept &= self.swaps.are_whole(delta)
        if self.swaps is not None and self.max_changed is not None:
            left = self.max_changed - self._counted(self.swaps.chosen(delta))
            kept &= row_sum(self.by_column(delta.abs()) > 0) <= left
        return kept

    def size_of(self, delta: Tensor) -> Tensor:
        return super().size_of(self._numeric(delta))

    def by_column(self, values: Tensor) -> Tensor:
        return super().by_column(self._numeric(values))

    def at_full_budget(self, direction: Tensor) -> Tensor:
        """Also take each category's member in which `direction` is largest."""
        delta = super().at_full_budget(direction)
        if self.swaps is None or self.swaps.is_held:
            return delta
        direction = direction.to(delta).expand_as(delta)
        if self.max_changed is not None:  # or the swaps would always crowd the other columns out
            direction = direction * self.leading(super().by_column(direction.square()))
        return self.legal(self.swaps.making(self.swaps.favoured(direction), delta))

    def random(self, generator: torch.Generator) -> Tensor:
        """It stands for a change nearby, and so makes no swap of its own."""
        if self.swaps is None or self.swaps.is_held:
            return super().random(generator)
        return self.holding(self.swaps.clean).random(generator)

    def only(self, columns: Tensor) -> Region:
        if self.swaps is None or self.swaps.is_held:
            return super().only(columns)
        return self.holding(self.swaps.clean).only(columns)

    def holding(self, choices: Tensor) -> "FeasibleRegion":
        """Fix each category's member. `max_changed` then counts only the other columns."""
        assert self.swaps is not None
        return replace(self, swaps=self.swaps.holding(choices))

    def settled_on(self, delta: Tensor) -> Region:
        """Hold the swaps of `delta`. Under `max_changed`, they come before the other columns."""
        if self.swaps is None or self.swaps.is_held:
            return super().settled_on(delta)
        choices = self.swaps.chosen(delta)
        if self.max_changed is None:
            return self.holding(choices)
        choices = self.swaps.at_most(self.max_changed, choices)
        merits = self.by_column(delta.square())
        ranks = merits.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        left = self.max_changed - self._counted(choices)
        return self.holding(choices).only((ranks < left[:, None]).reshape(merits.shape))

    def select(self, rows: Tensor) -> Region:
        part = super().select(rows)
        assert isinstance(part, FeasibleRegion)
        swaps = self.swaps and self.swaps.select(rows)
        constraints = self.constraints and self.constraints.select(rows)
        return replace(part, swaps=swaps, constraints=constraints)

    def exactly(self, moved: Tensor, delta: Tensor) -> Tensor:
        return moved if self.swaps is None else self.swaps.exactly(moved, delta)

    def _numeric(self, values: Tensor) -> Tensor:
        return values if self.swaps is None else self.swaps.without(values)

    def _counted(self, choices: Tensor) -> Tensor:
        """Return how many of each input's `max_changed` these choices use up."""
        assert self.swaps is not None
        return self.swaps.swapped(choices).sum(1) * (not self.swaps.is_held)

    def _box_with(self, swapped: Tensor) -> Box:
        low, high = self.box
        reach = torch.as_tensor(self.reach).double().expand_as(low)
        return Box(low + swapped, high + swapped, reach.square())

    def _mended(self, delta: Tensor, box: Box) -> Tensor:
        assert self.constraints is not None
        if self.increment is None:
            return self.constraints.legal(delta, box, torch.zeros_like(delta))
        return self._whole(self.constraints.legal(delta, box, self.increment), torch.round)

    def _with_room_made(self, delta: Tensor) -> Tensor:
        """Under L2, shrink the free columns by as much as the constrained ones have grown."""
        assert self.constraints is not None
        free = self._numeric(self.constraints.without(delta))
        left = (self.threat.eps * (1 - 1e-6)) ** 2 - self.size_of(delta - free).square()
        share = (left.clamp(min=0).sqrt() / self.size_of(free)).nan_to_num(1).clamp(max=1)
        shrunk = free * spread(share, free)
        if self.increment is not None:
            shrunk = self._whole(shrunk, torch.trunc)
        return torch.where(spread(share < 1, free), delta - free + shrunk, delta)

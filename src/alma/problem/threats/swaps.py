"""Which member of each one-hot category the rows of one batch may take."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from alma.problem.threats.row_rules import RowRules
from alma.problem.threats.units import as_rows, shaped_like

_NEAR = 1e-5
"""In the file's units, how far float32 may leave a member's change from a whole swap."""


@dataclass(frozen=True)
class Swaps:
    """A *choice* is a member's place in its category, for each of batch × time × categories."""

    axis: int
    members: Tensor
    """Categories × places: the columns. A short category is filled with places never allowed."""
    off: Tensor
    on: Tensor
    """With `off`, what the model gets in each column for 1 and for 0."""
    clean: Tensor
    """The choices of the clean rows."""
    allowed: Tensor
    """Batch × time × categories × places."""
    is_held: bool = False
    """Whether the choices are made, and counted against `max_changed` already."""

    @classmethod
    def around(cls, rules: RowRules, clean: Tensor, axis: int, down: Tensor, up: Tensor) -> "Swaps":
        """`down` and `up` are how far the limits other than eps let each value move."""
        groups = list(rules.categories.values())
        widest = max(map(len, groups))
        members = torch.tensor([own + own[:1] * (widest - len(own)) for own in groups])
        real = torch.arange(widest) < torch.tensor([[len(own)] for own in groups])
        members, real = members.to(clean.device), real.to(clean.device)
        off, on = (rules.level(value).to(clean.device) for value in (0, 1))

        is_on = (as_rows(clean, axis) > (off + on) / 2)[..., members] & real
        jump = (1 - _NEAR) * (on - off)
        rises = (as_rows(up, axis) >= jump)[..., members] & real
        falls = (as_rows(down, axis) >= jump)[..., members] & real
        choices = is_on.byte().argmax(-1)
        is_free = (is_on.sum(-1) == 1) & (is_on & falls).any(-1)
        allowed = one_hot(choices, widest).bool() | (rises & is_free[..., None])
        return cls(axis, members, off, on, choices, allowed)

    def select(self, rows: Tensor) -> "Swaps":
        return replace(self, clean=self.clean[rows], allowed=self.allowed[rows])

    def holding(self, choices: Tensor) -> "Swaps":
        return replace(self, allowed=one_hot(choices, self.members.shape[1]).bool(), is_held=True)

    def numbering(self) -> tuple[Tensor, Tensor]:
        """Count each input's combinations, and give each choice's place value in their numbers.

        Both are floats, since they can be too large for an integer.
        """
        counts = self.allowed.sum(-1).flatten(1).double()
        return counts.prod(1), counts.cumprod(1) / counts

    def chosen(self, delta: Tensor) -> Tensor:
        """Return the allowed choices that are nearest to a change. A tie keeps the clean one."""
        moves = (as_rows(delta, self.axis) / (self.on - self.off))[..., self.members]
        position = moves.nan_to_num() + (1 + _NEAR) * one_hot(self.clean, self.members.shape[1])
        return position.where(self.allowed, -torch.inf).argmax(-1)

    def favoured(self, direction: Tensor) -> Tensor:
        """Return the allowed choices in which `direction` is largest, where it is above 0."""
        merit = as_rows(direction, self.axis)[..., self.members]
        best = merit.where(self.allowed, -torch.inf).max(-1)
        return self.granted(best.indices.where(best.values > 0, self.clean))

    def granted(self, wishes: Tensor) -> Tensor:
        """Return the choices that are allowed, and in place of the others the clean ones."""
        places = self.members.shape[1]
        merit = 2 * one_hot(wishes, places) + one_hot(self.clean, places)
        return merit.where(self.allowed, -1).argmax(-1)

    def nth(self, numbers: Tensor) -> Tensor:
        """Return the allowed choices with these numbers. The count starts over after the last."""
        ranks = numbers % self.allowed.sum(-1)
        return (self.allowed.cumsum(-1) > ranks[..., None]).byte().argmax(-1)

    def swapped(self, choices: Tensor) -> Tensor:
        """Tell for each input and category whether any row in time has another member."""
        return (choices != self.clean).any(1)

    def at_most(self, count: int, choices: Tensor) -> Tensor:
        """Undo each input's swaps in all but its first `count` swapped categories."""
        return choices.where((self.swapped(choices).cumsum(1) <= count)[:, None], self.clean)

    def columns_of(self, choices: Tensor) -> Tensor:
        return self.members[torch.arange(len(self.members), device=choices.device), choices]

    def change(self, choices: Tensor, like: Tensor) -> Tensor:
        """Return the change that makes these choices, and is 0 in every other column."""
        jump = (self.on - self.off).to(like)
        old, new = self.columns_of(self.clean), self.columns_of(choices)
        rows = like.new_zeros(*choices.shape[:2], len(jump))
        rows = rows.scatter(2, new, jump[new]).scatter_add(2, old, -jump[old])
        return shaped_like(rows, like, self.axis)

    def without(self, values: Tensor) -> Tensor:
        """Set the members' columns to 0."""
        return values.index_fill(self.axis, self.members.flatten(), 0)

    def making(self, choices: Tensor, delta: Tensor) -> Tensor:
        """Return `delta`, with these choices in place of its own."""
        return self.without(delta) + self.change(choices, delta)

    def are_whole(self, delta: Tensor) -> Tensor:
        """Tell which inputs' changes leave every category one-hot, with an allowed member."""
        gaps = as_rows(delta - self.making(self.chosen(delta), delta), self.axis)
        return (gaps.abs() <= _NEAR * (self.on - self.off)).flatten(1).all(1)

    def exactly(self, moved: Tensor, delta: Tensor) -> Tensor:
        """Give the members that a legal `delta` swaps the very values of 0 and 1.

        A sum would miss them by its rounding, which is large where a std is tiny.
        """
        turned = as_rows(delta - self.without(delta), self.axis)
        rows = as_rows(moved, self.axis)
        rows = torch.where(turned > 0, self.on.to(rows), rows)
        rows = torch.where(turned < 0, self.off.to(rows), rows)
        return shaped_like(rows, moved, self.axis).contiguous()

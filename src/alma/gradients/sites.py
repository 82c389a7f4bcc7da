"""The places where a gradient may die, and how wide a surrogate each one gets.

A surrogate should feel every threshold that the attack can reach and none beyond, so its width is
a multiple of how far random noise at the same budget moves that place's input.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.rows import spread

Key = tuple[str, int]
"""An operation's name, and how many calls of that name on the input's path it has had."""

Movement = Callable[[Tensor, Tensor], Tensor]
"""From a place's clean and noisy input, the changes that decide its output."""

Blocked = Callable[[float], bool]
"""Whether a place hides its gradient, given how far noise moves its input."""


def plain_movement(clean: Tensor, noisy: Tensor) -> Tensor:
    return noisy - clean


@dataclass(frozen=True)
class Relaxation:
    """How one pass of a search uses the surrogates."""

    widths: Tensor
    """Each image's surrogate width, as a multiple of the movement under noise."""
    softness: float = 0.0
    """How far the forward values are moved from the exact ones (0) to the surrogates' (1)."""


@dataclass
class Sites:
    """The sites of a search pass, with the movements that a survey measured."""

    movements: dict[Key, float]
    relaxation: Relaxation
    wants_curves: bool

    def width(
        self, key: Key, value: Tensor, movement: Movement, blocked: Blocked | None
    ) -> Tensor | None:
        """Return the surrogate's width for `value`, or None to leave the operation alone."""
        if key not in self.movements:
            return None if blocked else typical_movement(value)
        widths = self.relaxation.widths
        if value.ndim == 0 or len(value) % len(widths):
            return self.movements[key] * widths.mean()
        rows = widths[:, None].expand(-1, len(value) // len(widths)).reshape(-1)
        return self.movements[key] * spread(rows, value).to(value.dtype)

    def used(self, key: Key, kind: str, result: Tensor) -> None:
        """Note that the gradient passes through `result` only thanks to a repair."""


@dataclass(frozen=True)
class Site:
    """One call of one operation, as a stand-in sees it."""

    sites: Sites
    key: Key

    def width(
        self, value: Tensor, movement: Movement = plain_movement, blocked: Blocked | None = None
    ) -> Tensor | None:
        return self.sites.width(self.key, value, movement, blocked)


def typical_movement(value: Tensor) -> Tensor:
    """Guess a movement for a place that noise did not move."""
    return 0.05 * value.detach().nan_to_num(0, 0, 0).std(correction=0) + torch.finfo().eps

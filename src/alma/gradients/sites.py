"""The places where a gradient may die, and how wide a surrogate each one gets.

A surrogate's *width* is the range of inputs over which it smooths a jump. That should cover every
threshold that the attack can reach and none beyond, so it is a multiple of the place's *movement*:
how far random noise at the same budget moves its input.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from alma.rows import spread

Key = tuple[str, Hashable]
"""An operation's name, and where in the model it is called."""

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

    @classmethod
    def even(cls, rows: Tensor, width: float = 1.0, softness: float = 0.0) -> "Relaxation":
        """Give each of `rows` the same width."""
        return cls(rows.new_full((len(rows),), width), softness)


@dataclass(frozen=True)
class OutsideStep:
    """What is known of a step outside PyTorch."""

    slope: float
    table: tuple[Tensor, Tensor] | None = None
    """If it treats each value by itself: the edges between its pieces, and each piece's result."""

    def look_up(self, values: Tensor) -> Tensor:
        assert self.table is not None
        edges, results = self.table
        return results[torch.bucketize(values.contiguous(), edges)]


@dataclass(frozen=True)
class Measured:
    """What a `Survey` of a clean and a noisy pass found."""

    movements: dict[Key, float] = field(default_factory=dict)
    """How far noise moves each place's input."""
    outside: dict[Key, OutsideStep] = field(default_factory=dict)
    irregular: bool = False
    """Whether the model branches, splits its batch or loops over it. A tensor's rows then need
    not be the inputs', so all inputs and all calls from one place get the same width."""


@dataclass
class Sites:
    """Gives each repaired operation of a pass its surrogate's width, from the measured movements.

    The methods that note something do nothing here. `Survey` overrides them to collect its
    findings.
    """

    measured: Measured
    relaxation: Relaxation
    wants_curves: bool

    def width(
        self, key: Key, value: Tensor, movement: Movement, blocked: Blocked | None
    ) -> Tensor | None:
        """Return the surrogate's width for `value`, or None to leave the operation alone."""
        movements = self.measured.movements
        if key not in movements:
            return None if blocked else typical_movement(value)
        widths = self.relaxation.widths
        if self.measured.irregular:
            return movements[key] * widths[0].to(value.dtype)
        if value.ndim == 0 or len(value) % len(widths):
            return movements[key] * widths.mean()
        rows = widths[:, None].expand(-1, len(value) // len(widths)).reshape(-1)
        return movements[key] * spread(rows, value).to(value.dtype)

    def used(self, key: Key, kind: str, result: Tensor) -> None:
        """Note that the gradient passes through `result` only thanks to a repair."""

    def leaves(self, key: Key, tensor: Tensor) -> Tensor | None:
        """Note that `tensor` leaves PyTorch. Return other values to hand out, if any."""
        return None

    def arrives(self, key: Key, source: Tensor, result: Tensor) -> OutsideStep | None:
        """Note that `source` came back as `result`, and return what is known of that step."""
        return self.measured.outside.get(key)

    def hides(self, key: Key) -> None:
        """Note a part of the model that we cannot see into."""

    def decides(self) -> None:
        """Note that the data has decided a branch or a shape."""


@dataclass(frozen=True)
class Site:
    """One call of one operation, as its surrogate sees it."""

    sites: Sites
    key: Key

    def width(
        self, value: Tensor, movement: Movement = plain_movement, blocked: Blocked | None = None
    ) -> Tensor | None:
        """Return the surrogate's width for `value`, or None if `blocked` says it needs none.

        Ask once in a call. A survey pairs the nth request of the noisy pass with the nth of the
        clean one, so a second request would be paired with another call.
        """
        return self.sites.width(self.key, value, movement, blocked)

    def reporter(self, kind: str) -> Callable[[Tensor], Tensor]:
        """Return a function that passes a surrogate's result on, and notes that it was used."""

        def report(soft: Tensor) -> Tensor:
            self.sites.used(self.key, kind, soft)
            return soft

        return report


def typical_movement(value: Tensor) -> Tensor:
    """Guess a movement for a place that noise did not move."""
    return 0.05 * value.detach().nan_to_num(0, 0, 0).std(correction=0) + torch.finfo().eps

"""Some inputs before and after their attack, with the model's outputs for both."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_PARTS = ("original", "attacked", "original_output", "attacked_output")


@dataclass(frozen=True)
class Examples:
    original: Tensor
    attacked: Tensor
    original_output: Tensor
    attacked_output: Tensor
    details: Mapping[str, Tensor] = field(default_factory=dict)
    """What the goal adds for a report. See `Goal.details`."""

    @classmethod
    def from_named(cls, tensors: Mapping[str, Tensor]) -> "Examples":
        details = {name: value for name, value in tensors.items() if name not in _PARTS}
        original, attacked, original_output, attacked_output = (tensors[part] for part in _PARTS)
        return cls(original, attacked, original_output, attacked_output, details)

    @classmethod
    def joined(cls, batches: Iterable["Examples"]) -> "Examples":
        parts = [batch.named() for batch in batches]
        return cls.from_named({name: torch.cat([p[name] for p in parts]) for name in parts[0]})

    @property
    def change(self) -> Tensor:
        return self.attacked - self.original

    def named(self) -> dict[str, Tensor]:
        """Return the tensors under the names that a file gives them."""
        return {part: getattr(self, part) for part in _PARTS} | dict(self.details)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Examples":
        return self.from_named({name: change(value) for name, value in self.named().items()})

    def case(self, row: int) -> tuple[Tensor, ...]:
        """Return one row of the two inputs, and then of the two outputs."""
        return tuple(getattr(self, part)[row] for part in _PARTS)

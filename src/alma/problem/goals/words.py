"""How to speak of a goal. A run stores this, so that its report needs no goal."""

from dataclasses import dataclass

from torch import Tensor

NAMED_GOALS = ("damage", "quality", "rate", "tokens", "hide", "false-alarm")
"""The goals that have words of their own."""


@dataclass(frozen=True)
class GoalWords:
    """How to speak of a goal's score. See `alma.goals.Goal`."""

    name: str = "damage"
    quantity: str = "damage"
    unit: str = ""
    higher_is_worse: bool = True
    threshold: float | None = None

    def met(self, score: Tensor) -> Tensor:
        """Tell which stored scores lie on the attacker's side of the threshold."""
        assert self.threshold is not None
        return ((score > self.threshold) == self.higher_is_worse) | score.isnan()

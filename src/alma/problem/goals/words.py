"""How to speak of a goal. A run stores this, so that its report needs no goal."""

from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Phrases:
    """Templates, in which a report fills in the names in braces. A goal gives those that differ."""

    verdict: str = "{change} takes the mean {quantity} from {clean} to {attacked}."
    meaning: str = "A {higher_or_lower} {quantity} is the attacker’s aim."
    label: str = "{quantity_in_unit}"
    """Stands beside a score."""
    candidates: str = "{noun}"
    """The inputs that may cross a threshold."""
    outcome: str = "taken {above_or_down_to} a {quantity} of {limit}"
    short_outcome: str = "taken past the threshold"
    heading: str = "crossed"
    """The heading of the column that counts the inputs which crossed the threshold."""
    already: str = "are past the threshold to begin with"
    held: str = "count that holds"
    harm: str = "mean {rise_or_fall} in {quantity}"
    """What a defence is to lower."""
    despite_defence: str = "under a fresh attack at {eps}, the {harm} is {less_or_more}"


@dataclass(frozen=True)
class GoalWords:
    """The attributes of `alma.goals.Goal` that a report reads."""

    name: str
    quantity: str
    unit: str
    higher_is_worse: bool
    threshold: float | None
    stops_at_threshold: bool
    is_damage: bool
    is_quality: bool
    is_share: bool
    steers: bool
    opposite: str
    phrases: Phrases = field(default_factory=Phrases)

    @classmethod
    def of(cls, goal: Any) -> "GoalWords":
        return cls(**{word.name: getattr(goal, word.name) for word in fields(cls)})

    @property
    def label(self) -> str:
        return self.say(self.phrases.label)

    def say(self, template: str, **given: str) -> str:
        higher = self.higher_is_worse
        return template.format(
            quantity=self.quantity,
            quantity_in_unit=f"{self.quantity} in {self.unit}" if self.unit else self.quantity,
            unit=self.unit,
            threshold=self.threshold,
            higher_or_lower="higher" if higher else "lower",
            above_or_down_to="above" if higher else "down to",
            rise_or_fall="rise" if higher else "fall",
            **given,
        )

    def met(self, score: Tensor) -> Tensor:
        """Tell which stored scores lie on the attacker's side of the threshold."""
        assert self.threshold is not None
        return ((score > self.threshold) == self.higher_is_worse) | score.isnan()

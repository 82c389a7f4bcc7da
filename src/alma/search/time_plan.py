"""How a run that was given a time spends it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TimePlan:
    steps: int
    """For each input."""
    inputs: int
    """How many are attacked. They are spread evenly over the data."""
    available: int
    training_steps: int | None = None
    """The steps for training, where the run is that of a defence."""

    @property
    def is_sample(self) -> bool:
        return self.inputs < self.available

    def sentence(self) -> str:
        steps = f"To fit the time, each input gets up to {self.steps:,} step"
        steps += "s" * (self.steps > 1)
        if not self.is_sample:
            return f"{steps}."
        sample = f"an evenly spread sample of {self.inputs:,} of the {self.available:,} inputs"
        return f"{steps}, and only {sample} is attacked."

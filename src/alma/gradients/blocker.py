"""A place where a model's gradient dies."""

from dataclasses import dataclass

_EFFECTS = {
    "cut": "cuts the output off from the input's gradient",
    "zero": "has a gradient of exactly zero",
    "saturated": "is saturated, so its gradient is almost zero",
    "sparse": "keeps only a few values, and hides the gradient of the rest",
    "misleading": "swings so fast that the gradient says little about a change of this size",
    "opaque": "does what alma cannot see, so its gradient is a guess",
    "random": "draws random numbers, so one gradient says little",
    "unknown": "blocks the gradient",
}


@dataclass(frozen=True)
class Blocker:
    """A place where the model's gradient dies."""

    kind: str
    """One of cut, zero, saturated, sparse, misleading, opaque, random and unknown."""
    operation: str
    module: str
    source: str
    repaired: bool

    def __str__(self) -> str:
        if self.kind == "unknown":
            place = f"at or just before {self.module}" if self.module else "after the last layer"
        elif self.module or self.source:
            place = f"in {self.module or 'the model’s forward'}"
        else:
            place = "in the model"
        source = f" ({self.source})" if self.source else ""
        return f"{self.operation} {place}{source} {_EFFECTS[self.kind]}"

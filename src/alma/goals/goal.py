"""What every goal offers to a search, the checks and a report."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from alma.model import Trace, Tracer, Wanted


@dataclass(frozen=True, kw_only=True)
class Clean(Trace):
    """The pass over a batch's own inputs, which have these `indices` in their data set."""

    tracer: Tracer
    goal: "Goal"
    indices: Sequence[int]
    seeds: Sequence[int]

    @cached_property
    def score(self) -> Tensor:
        return self.goal.score(self, self)


class Goal:
    """One score per input. A subclass gives `score`, and the attributes that differ."""

    name = "custom"
    quantity = "score"
    """What a report calls the score."""
    unit = ""
    higher_is_worse = True
    wanted = Wanted()
    """The parts of a pass that `score` reads."""
    rewards_distortion = False
    """Whether moving any layer tends to help, so that the paper's objectives are worth a try."""

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = threshold

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        """Score each input from the passes' `input`, `output`, `latents` or `returned`."""
        raise NotImplementedError

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        """Return what a search climbs. Override it where the score has no useful gradient."""
        return self.sign * self.score(attacked, clean)

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        """Compute a pass's `readings`. Steps that block a gradient here are repaired too."""
        return ()

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_worse else -1

    def gain(self, score: Tensor, clean_score: Tensor) -> Tensor:
        """Return how far the attacker got. A model that returns NaN is the worst case."""
        return (self.sign * (score - clean_score)).nan_to_num(float("inf"), float("inf"))

    def succeeded(self, score: Tensor) -> Tensor | None:
        if self.threshold is None:
            return None
        return ((score > self.threshold) == self.higher_is_worse) | score.isnan()

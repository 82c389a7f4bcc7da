"""The ways of searching that compete for a budget, and their step schedules.

The schedules were tuned by damage per step on VAEs, a codec, a VQ-VAE and a binary code.
"""

from dataclasses import dataclass

from alma.search.objectives import Objective
from alma.search.optimizers import SignSteps

HARD = 0.7
"""The share of a relaxed run after which its forward values are exact."""


@dataclass(frozen=True)
class Schedule:
    """The step rules for one kind of gradient. They are templates: `replace` makes a fresh one."""

    fresh: tuple[SignSteps, ...]
    """For runs from a random start, used in turn."""
    fresh_steps: int
    mirror: SignSteps
    """For a run from the negative of another run's result."""
    mirror_steps: int
    refine: SignSteps


SMOOTH = Schedule(
    fresh=(
        SignSteps(power=0.4, gains=(2, 4), sizes=(2.5, 0.5), power_momentum=-0.5),
        SignSteps(power=0.6, gains=(1, 2), sizes=(2.5, 0.5), power_momentum=-0.5),
    ),
    fresh_steps=17,
    mirror=SignSteps(power=0.5, gains=(1.5, 3), sizes=(2.5, 0.5), power_momentum=-0.3),
    mirror_steps=12,
    refine=SignSteps(sizes=(1.2, 0.05), momentum=0.5),
)
_STEADY = SignSteps(power=0.3, gains=(2, 4), sizes=(1, 0.05), power_momentum=0.6, momentum=0.6)
ROUGH = Schedule((_STEADY,), 46, _STEADY, 46, SignSteps(sizes=(0.9, 0.05), momentum=0.7))
NOISY = Schedule(
    fresh=(SignSteps(power=0.4, gains=(1, 3), sizes=(1, 0.05), power_momentum=0.6, momentum=0.8),),
    fresh_steps=22,
    mirror=SignSteps(power=0.3, gains=(1.5, 3), sizes=(1, 0.05), power_momentum=0.6, momentum=0.8),
    mirror_steps=16,
    refine=SignSteps(sizes=(0.6, 0.02), momentum=0.9),
)


@dataclass(frozen=True)
class Method:
    name: str
    objective: Objective
    schedule: Schedule
    repaired: bool = False
    relaxed: bool = False
    """Whether a run starts on the surrogates' smooth values, and hardens to the exact ones."""
    widths: tuple[float, ...] = (1.0,)
    """Factors on the surrogates' width to try. Each image keeps its best."""

    def softness(self, done: float) -> float:
        return max(0.0, 1 - done / HARD) if self.relaxed else 0.0


def narrowing(done: float) -> float:
    """Return the surrogates' width during a run, in multiples of the movement under noise."""
    return 3.5 * (1.0 / 3.5) ** done

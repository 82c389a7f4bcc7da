"""The step sizes for smooth, rough and noisy gradients.

They were tuned by damage per step on VAEs, a codec, a VQ-VAE and a binary code.
"""

from dataclasses import dataclass

from alma.search.optimizers import Adam, SignSteps

Steps = SignSteps | Adam


@dataclass(frozen=True)
class StepSizes:
    """The optimisers for one kind of gradient. They are templates: `replace` makes a fresh one."""

    fresh: tuple[Steps, ...]
    """For runs from a random start, used in turn."""
    fresh_steps: int
    mirror: Steps
    """For a run from the negative of another run's result."""
    mirror_steps: int
    refine: Steps


SMOOTH = StepSizes(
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
ROUGH = StepSizes((_STEADY,), 46, _STEADY, 46, SignSteps(sizes=(0.9, 0.05), momentum=0.7))
DIRECTED = StepSizes(
    fresh=(Adam(0.6, 0.7), SignSteps(sizes=(1.5, 0.02), momentum=0.5)),
    fresh_steps=40,
    mirror=Adam(0.6, 0.7),
    mirror_steps=40,
    refine=Adam(0.15, 0.8),
)
"""For goals that want the output somewhere, not just far away. Their best point may lie inside."""
NOISY = StepSizes(
    fresh=(SignSteps(power=0.4, gains=(1, 3), sizes=(1, 0.05), power_momentum=0.6, momentum=0.8),),
    fresh_steps=22,
    mirror=SignSteps(power=0.3, gains=(1.5, 3), sizes=(1, 0.05), power_momentum=0.6, momentum=0.8),
    mirror_steps=16,
    refine=SignSteps(sizes=(0.6, 0.02), momentum=0.9),
)

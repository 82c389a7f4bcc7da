"""How to step, for each kind of gradient that the diagnosis can find.

Sizes are multiples of eps. They were tuned by gain per step, on small VAEs, a codec, a VQ-VAE, a
binary code and a dense detector.
"""

from dataclasses import dataclass, replace

from alma.search.optimizers import Adam, PowerSteps, SignSteps

Steps = PowerSteps | SignSteps | Adam


@dataclass(frozen=True)
class StepSizes:
    """The optimisers are templates: `replace` makes a fresh one."""

    fresh: Steps
    """For a run from a new point, or from the mirror image of a result."""
    refine: Steps
    """For carrying a result on."""
    shortest: int
    """A run of fewer steps does not get far enough to be judged."""
    longest: int
    """After this many steps, a new start gains more than carrying on."""


SMOOTH = StepSizes(PowerSteps(), SignSteps(sizes=(1.5, 0.1), momentum=0.4), 7, 15)
"""An exact gradient can be followed across the whole box at once."""
ROUGH = StepSizes(
    SignSteps(power=0.3, sizes=(1, 0.05), power_momentum=0.6, momentum=0.6),
    SignSteps(sizes=(0.9, 0.05), momentum=0.7),
    46,
    46,
)
"""A surrogate's gradient holds only nearby and on average, and its relaxation hardens slowly."""
BRIEF = replace(ROUGH, shortest=16, longest=16)
"""A blocked model's own gradient competes in case the surrogates mislead. It has no relaxation to
harden, and so settles soon."""
NOISY = StepSizes(
    SignSteps(power=0.4, gains=(1, 3), sizes=(1, 0.05), power_momentum=0.6, momentum=0.8),
    SignSteps(sizes=(0.6, 0.02), momentum=0.9),
    20,
    20,
)
"""Each gradient is of another draw or other inputs, so five to ten of them are averaged."""
DIRECTED = StepSizes(Adam(0.6, 0.7), Adam(0.15, 0.8), 40, 40)
"""A goal that wants the output somewhere, and not just far away, may peak inside the box."""

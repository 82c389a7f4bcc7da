"""The goal of lowering a codec's picture quality, measured against the original input."""

from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Trace, Tracer
from alma.problem.goals.goal import Clean, Goal
from alma.problem.goals.words import Phrases
from alma.rows import row_mean

_LEAST_ERROR = 1e-20
"""Keeps a perfect reconstruction finite, at 200 dB."""


class Quality(Goal):
    """Lower the PSNR of Y(x′) against x, as x was before any `through`."""

    name, quantity, unit = "quality", "PSNR", "dB"
    higher_is_worse = False
    rewards_distortion = True
    is_quality = True
    phrases = Phrases(meaning="dB is PSNR against the original: lower is worse.")

    def fitted(self, tracer: Tracer, samples: Samples) -> Goal:
        if not samples.bounded:
            raise AlmaError(
                "The goal quality is a PSNR, which needs values from 0 to 1, and this data is "
                "raw. Use the goal damage."
            )
        return self

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        original = clean.tracer.model.reconstructed(clean.input)
        error = row_mean((attacked.output - original).square())
        return -10 * error.clamp(min=_LEAST_ERROR).log10()

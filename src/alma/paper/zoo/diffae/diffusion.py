"""The noise schedule, and deterministic DDIM steps between an image and its noise."""

import math
import operator
from collections.abc import Callable
from itertools import accumulate, pairwise

from torch import Tensor

from alma.errors import AlmaError

TIMES = 1000
_BETAS = [1e-4 + (0.02 - 1e-4) * time / (TIMES - 1) for time in range(TIMES)]
SIGNAL_SHARE = tuple(accumulate((1 - beta for beta in _BETAS), operator.mul))
"""ᾱ_t: the share of the variance at each time that is still the image's."""

NoisePredictor = Callable[[Tensor, int], Tensor]


def time_grid(steps: int) -> range:
    """Return evenly spaced times from 0. Only some counts can be met with a whole stride."""
    if steps >= 2:
        grid = range(0, TIMES, math.ceil(TIMES / steps))
        if len(grid) == steps:
            return grid
    raise AlmaError(
        f"DiffAE's {TIMES} times cannot be crossed in {steps} even steps. "
        "Choose 2 to 36, 40, 50, 100, 125, 200, 250, 500 or 1000."
    )


def invert(predict: NoisePredictor, images: Tensor, steps: int) -> Tensor:
    """Return the noise from which images in [−1, 1] would be rendered."""
    return _walk(predict, images, time_grid(steps), last_share=0.0)


def render(predict: NoisePredictor, noise: Tensor, steps: int) -> Tensor:
    """Return images in [−1, 1]."""
    return _walk(predict, noise, time_grid(steps)[::-1], last_share=1.0)


def _walk(predict: NoisePredictor, state: Tensor, times: range, last_share: float) -> Tensor:
    shares = [*(SIGNAL_SHARE[time] for time in times), last_share]
    for time, (share, target) in zip(times, pairwise(shares), strict=True):
        state = _step(state, predict(state, time), share, target)
    return state


def _step(state: Tensor, noise: Tensor, share: float, target: float) -> Tensor:
    signal_scale, noise_scale = math.sqrt(share), math.sqrt(1 - share)
    image = ((state - noise_scale * noise.to(state.dtype)) / signal_scale).clamp(-1, 1)
    # Clipping moved the image, so the noise must be what now accounts for the rest.
    remainder = (state - signal_scale * image) / noise_scale
    return math.sqrt(target) * image + math.sqrt(1 - target) * remainder

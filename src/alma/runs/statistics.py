"""Compare two methods on the same images."""

import torch
from torch import Tensor

from alma.results import Ratio
from alma.rows import generator_for

_RESAMPLES = 2000


def paired_ratio(top: Tensor, bottom: Tensor) -> Ratio:
    """Return mean(top) / mean(bottom), with a percentile bootstrap over the images."""
    top, bottom, draws = top.double(), bottom.double(), generator_for("bootstrap")
    value = float(top.mean() / bottom.mean())
    if len(top) < 2:
        return Ratio(value, torch.nan, torch.nan)
    picks = (torch.randint(len(top), top.shape, generator=draws) for _ in range(_RESAMPLES))
    ratios = torch.stack([top[pick].sum() / bottom[pick].sum() for pick in picks])
    return Ratio(value, float(ratios.quantile(0.025)), float(ratios.quantile(0.975)))

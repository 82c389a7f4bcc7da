"""Compare two methods on the same images."""

import math
import warnings

import numpy as np
from torch import Tensor

from alma.results import Ratio


def paired_ratio(top: Tensor, bottom: Tensor) -> Ratio:
    """Return mean(top) / mean(bottom), with a percentile bootstrap over the images."""
    from scipy.stats import bootstrap  # slow to import, and seldom needed

    value = float(top.double().mean() / bottom.double().mean())
    if len(top) < 2:
        return Ratio(value, math.nan, math.nan)
    with warnings.catch_warnings(action="ignore"):  # a sum of zero gives NaN, which is reported
        found = bootstrap(
            [side.double().cpu().numpy() for side in (top, bottom)],
            lambda first, second, axis: first.sum(axis) / second.sum(axis),
            n_resamples=2000, batch=20, paired=True, method="percentile",
            rng=np.random.default_rng(0),
        )  # fmt: skip
    return Ratio(value, *map(float, found.confidence_interval))


def paired_change(now: Tensor, before: Tensor) -> Ratio:
    """Return (mean(now) − mean(before)) / |mean(before)|, with Student's interval over the pairs.

    The interval is the delta method's. Resampling a table's million rows would take minutes.
    """
    from scipy.special import stdtrit  # slow to import, and seldom needed

    count, base, change = len(now), float(before.mean()), float((now - before).mean())
    if base == 0:
        return Ratio(change * math.inf if change else 0.0, math.nan, math.nan)
    value = change / abs(base)
    if count < 2:
        return Ratio(value, math.nan, math.nan)
    residuals = (now - before * float(now.mean()) / base) / base
    reach = float(stdtrit(count - 1, 0.975)) * float(residuals.std()) / math.sqrt(count)
    return Ratio(value, value - reach, value + reach)

"""Intervals: for two methods on the same inputs, and for all inputs from a sample."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Ratio:
    """One mean over another, with a 95 % interval from resampling the paired images."""

    value: float
    low: float
    high: float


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


def paired_change(now: Tensor, before: Tensor, most: float = math.inf) -> Ratio:
    """Return (mean(now) − mean(before)) / |mean(before)|, with Student's interval over the pairs.

    The interval is the delta method's. Resampling a table's million rows would take minutes.
    For values that are never negative it is of the ratio's logarithm, and so ends above −100 %.
    It also ends where the mean would pass the `most` that it can be.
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
    if now.min() < 0 or before.min() < 0 or value <= -1:
        return Ratio(value, value - reach, value + reach)
    ratio, factor = 1 + value, math.exp(min(reach / (1 + value), 700))
    return Ratio(value, ratio / factor - 1, min(ratio * factor, most / base) - 1)


def highest_share(count: int, sampled: int) -> float:
    """Return the upper end of a one-sided 95 % interval for a share (Clopper and Pearson)."""
    from scipy.special import betaincinv  # slow to import, and seldom needed

    return float(betaincinv(count + 1, sampled - count, 0.95)) if count < sampled else 1.0


def highest_mean(mean: float, deviation: float, sampled: int, available: int) -> float:
    """Return the upper end of a one-sided 95 % interval for the mean of all inputs (Student).

    `deviation` is the sample's, computed with `sampled` as the divisor and not one less.
    """
    from scipy.special import stdtrit  # slow to import, and seldom needed

    if sampled < 2:
        return math.inf
    error = deviation * math.sqrt((1 - sampled / available) / (sampled - 1))
    return mean + float(stdtrit(sampled - 1, 0.95)) * error

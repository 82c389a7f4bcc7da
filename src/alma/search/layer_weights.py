"""The layer weights of Eq. 12."""

import math
from collections.abc import Sequence

from alma.errors import AlmaError

WEIGHTINGS = ("kappa", "uniform", "random")


def layer_weights(kappas: Sequence[float], cap: float | None = None) -> list[float]:
    """Return w_k = (Σκ − κ_k) / Σ_j (Σκ − κ_j), with each κ limited to `cap` (Appendix D).

    Infinite κ are the formula's limit as they grow together: they share all of Σκ equally.

    >>> layer_weights([1, 1, 2])
    [0.375, 0.375, 0.25]
    """
    check_cap(cap)
    if len(kappas) < 2:
        return [1.0] * len(kappas)
    capped = [min(math.inf if math.isnan(k) else k, cap or math.inf) for k in kappas]
    largest = max(capped)
    scaled = [float(k == largest) if math.isinf(largest) else k / largest for k in capped]
    total = sum(scaled)
    return [(1 - k / total) / (len(scaled) - 1) for k in scaled]


def check_cap(cap: float | None) -> None:
    if cap is not None and not cap >= 1:
        raise AlmaError(f"The cap on κ is {cap}, but no κ is below 1. Give 1 or more, such as 100.")

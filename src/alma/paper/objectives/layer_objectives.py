"""The paper's four objectives, as functions of an attacked and a clean pass.

latent is Δ(φ), output is Δ(Y), lma is Δ(Y)·Δ(φ) (Eq. 9), and alma is Δ(Y)·Σ w_k Δ(φ_k) (Eq. 14).
Without a decoder, Δ(φ) takes the place of Δ(Y).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.model import Trace, Wanted
from alma.paper.objectives.distances import Distance


@dataclass(frozen=True)
class Objective:
    name: str
    distance: Distance
    layer_weights: Sequence[float] = ()
    encoder_only: bool = False

    def __post_init__(self) -> None:
        if self.encoder_only and self.name in ("output", "lma"):
            raise AlmaError(
                f"The {self.name} objective needs the decoder's gradient, and this search is "
                "encoder-only. Choose latent, alma or auto."
            )

    @property
    def wanted(self) -> Wanted:
        factors = OBJECTIVES[self.name]
        return Wanted(not self.encoder_only, _latent in factors, _layers in factors)

    def __call__(self, attacked: Trace, clean: Trace) -> Tensor:
        """Return the objective's value for each image."""
        return reduce(torch.mul, (f(self, attacked, clean) for f in OBJECTIVES[self.name]))

    def root(self, attacked: Trace, clean: Trace) -> Tensor:
        """Return the objective's square root, with twice that root's gradient.

        Summed over inputs, it makes a universal perturbation raise the mean distance, and not just
        the few largest squared distances.
        """
        value = self(attacked, clean)
        return value * (value.detach() + 1e-30).rsqrt()

    def between(self, attacked: Sequence[Tensor], clean: Sequence[Tensor]) -> list[Tensor]:
        # Layers may be in reduced precision during a search, but their distances are not.
        pairs = zip(attacked, clean, strict=True)
        return [self.distance(a.to(b.dtype), b) for a, b in pairs]


def _end(objective: Objective, attacked: Trace, clean: Trace) -> Tensor:
    return torch.stack(objective.between(attacked.ends, clean.ends)).sum(0)


def _latent(objective: Objective, attacked: Trace, clean: Trace) -> Tensor:
    return torch.stack(objective.between(attacked.latents, clean.latents)).sum(0)


def _layers(objective: Objective, attacked: Trace, clean: Trace) -> Tensor:
    # Eq. 14 sums over k = 1 … n − 1: the last layer's output is the other factor.
    splits = max(len(clean.layers) - 1, 1)
    distances = objective.between(attacked.layers[:splits], clean.layers[:splits])
    weighted = zip(objective.layer_weights[:splits], distances, strict=True)
    return torch.stack([weight * distance for weight, distance in weighted]).sum(0)


OBJECTIVES: dict[str, tuple[Callable[[Objective, Trace, Trace], Tensor], ...]] = {
    "latent": (_latent,),
    "output": (_end,),
    "lma": (_end, _latent),
    "alma": (_end, _layers),
}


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

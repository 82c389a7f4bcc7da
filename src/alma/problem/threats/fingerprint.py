"""Identify a threat of the user's own by what it does, since its code may read any variable."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from alma.data import Samples
from alma.problem.threats.threat import Threat
from alma.rows import generator_for, normal_rows

_SIZES = (0.01, 0.3, 1, 1000)
"""Of the trial changes, as multiples of the budget."""


def rule_digest(threat: Threat, samples: Samples, device: torch.device) -> str:
    """Hash what `threat` makes of some fixed changes and gradients, to eight digits."""
    digest, first = hashlib.sha256(), 0
    for chunk in samples.chunks():
        indices = range(first, first + len(chunk))
        first = indices.stop
        digest.update(_figures(threat, chunk.to(device), indices).encode())
    return digest.hexdigest()[:16]


def _figures(threat: Threat, inputs: Tensor, indices: Sequence[int]) -> str:
    exact = inputs.double()
    noise = normal_rows(inputs.shape[1:], indices, "rule").to(exact)
    full = threat.around(exact, indices).norm.rescaled(noise) * min(threat.eps, 1e6)
    changes = [size * side * full for size in _SIZES for side in (1, -1)]
    found = [threat.apply(exact, indices, change) - exact for change in changes]
    found.append(threat.direction(noise.to(inputs).sign()).double())
    weights = 1 + torch.rand(exact.shape, generator=generator_for("rule"), dtype=torch.float64)
    return " ".join(f"{float((part.cpu().abs() * weights).sum()):.7e}" for part in found)

"""Projected gradient ascent on any loss, tuned on the very inputs that it is judged on."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Score = Callable[[Tensor], Tensor]


def tuned_runs(
    loss: Score, score: Score, low: Tensor, high: Tensor, steps: int
) -> Iterator[tuple[str, Tensor]]:
    """Yield each setting's name, and each input's point of highest `score` under it."""
    for size, decays in itertools.product((1.0, 0.25, 0.05), (True, False)):
        point = low + torch.rand(low.shape, generator=torch.Generator().manual_seed(0)) * (
            high - low
        )
        best, highest = point.clone(), torch.full((len(point),), -math.inf)
        for step in range(steps):
            (gradient,) = torch.autograd.grad(loss(point.requires_grad_()).sum(), point)
            share = (1 + math.cos(math.pi * step / steps)) / 2 if decays else 1
            with torch.no_grad():
                point = (point + size * share * (high - low) / 2 * gradient.sign()).clamp(low, high)
                better = (now := score(point)) > highest
                best[better], highest[better] = point[better], now[better]
        yield f"steps of {size} eps" + ", decaying" * decays, best

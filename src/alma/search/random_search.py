"""A search that uses no gradient, after the Square attack (Andriushchenko et al., 2020)."""

import torch
from torch import Tensor

from alma.rows import generator_for
from alma.search.batch import Batch
from alma.search.optimizers import Best


def random_search(batch: Batch, queries: int, seed: int, start: Tensor | None = None) -> Best:
    """Redraw one block of the perturbation at a time, and keep what gains more.

    From a `start` the blocks are small, since a large one would undo more than it could gain.
    """
    region, draws = batch.region, generator_for(seed, "random search")
    delta, first = (region.random(draws), 0.5) if start is None else (start, 0.02)
    best = Best(delta, batch.judge(delta))
    for query in range(1, queries):
        share = first * 0.04 ** (query / queries)
        mask, fill = _block(delta.shape[1:], share, draws)
        candidate = torch.where(mask.to(delta.device), region.at_full_budget(fill), best.delta)
        candidate = region.legal(candidate)
        best = best.keep(candidate, batch.judge(candidate))
    return best


def _block(shape: torch.Size, share: float, draws: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return a mask over about `share` of a row, and signs: one per channel, if any."""
    channels = shape[:1] if len(shape) > 1 else ()
    sides = shape[len(channels) :]
    window = [slice(None)] * (1 + len(channels))
    for side in sides:
        length = max(1, round(side * share ** (1 / len(sides))))
        first = int(torch.randint(side - length + 1, (), generator=draws))
        window.append(slice(first, first + length))
    mask = torch.zeros(1, *shape, dtype=torch.bool)
    mask[tuple(window)] = True
    signs = torch.randn(
        (1, *channels, *[1] * len(sides)) if channels else (1, *shape), generator=draws
    )
    return mask, signs.sign().expand(1, *shape)

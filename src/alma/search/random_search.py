"""A search that uses no gradient, after the Square attack (Andriushchenko et al., 2020)."""

import torch
from torch import Tensor

from alma.rows import generator_for
from alma.search.batch import Batch
from alma.search.best import Best


def random_search(batch: Batch, start: Best, tries: int, seed: int, largest: float) -> Best:
    """Redraw one block of the perturbation at a time, and keep what gains more.

    The blocks shrink from the `largest` share of an input.
    """
    region, draws, best = batch.region, generator_for(seed, "random search"), start
    for done in range(tries):
        share = largest * 0.04 ** (done / tries)
        mask, fill = _block(best.delta.shape[1:], share, draws)
        tried = torch.where(mask.to(best.delta.device), region.at_full_budget(fill), best.delta)
        tried = region.legal(tried)
        best = best.keep(tried, batch.judge(tried))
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

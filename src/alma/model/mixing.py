"""Find out whether one input's output depends on the others in its batch."""

from collections.abc import Callable

import torch
from torch import Tensor


def agree(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


def mixes_rows(run: Callable[[Tensor], object], rows: Tensor) -> bool:
    """Whether the middle row's output changes when its two neighbours in the batch do.

    `run` must draw the same noise each time. The batch keeps its size, and so its kernels and their
    rounding.
    """
    first, middle = rows[0], rows[-1]
    other = first.flip(-1) / 2 + 0.25
    usual, changed = (run(torch.stack([side, middle, side])) for side in (first, other))
    if not isinstance(usual, Tensor) or not isinstance(changed, Tensor):
        return False
    if agree(usual[1], changed[1]):
        return False
    again = run(torch.stack([first, middle, first]))  # or it is noise that cannot be seeded
    return isinstance(again, Tensor) and agree(usual[1], again[1])

"""Group an input's values into cells that move together, so that fewer slopes must be measured."""

import math

import torch
from torch import Tensor


def cells_of(movable: Tensor, most: int, draws: torch.Generator) -> Tensor:
    """Return each value's cell, from 0 to under `most`, or −1 where it is to stay as it is.

    `movable` has the shape of one input. With too many values for a cell each, neighbours in space
    or in time share one. A row's columns have no neighbours, so some are drawn.
    """
    cells = torch.arange(movable.numel()).reshape(movable.shape)
    if movable.sum() > most and movable.ndim > 1:
        cells = _blocks(movable.shape, most, draws)
    used = cells[movable].unique()
    chosen = used[torch.randperm(len(used), generator=draws)[:most]]
    numbers = torch.full((int(cells.max()) + 1,), -1)
    numbers[chosen] = torch.arange(len(chosen))
    return numbers[cells].where(movable, -1).flatten()


def _blocks(shape: torch.Size, most: int, draws: torch.Generator) -> Tensor:
    """Cut a picture's sides, or a window's longer axis, into blocks with a random offset."""
    axes = range(1, len(shape)) if len(shape) > 2 else [max(range(2), key=shape.__getitem__)]

    def count(side: int) -> int:
        return math.prod(-(-n // side) if axis in axes else n for axis, n in enumerate(shape))

    side = next((side for side in range(2, max(shape)) if count(side) <= most), max(shape))
    cells = torch.zeros((), dtype=torch.long)
    for axis, length in enumerate(shape):
        places = torch.arange(length)
        if axis in axes:
            offset = int(torch.randint(side, (), generator=draws))
            places = (places + offset) % length // side
        cells = cells[..., None] * length + places
    return cells

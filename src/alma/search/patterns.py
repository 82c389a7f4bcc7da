"""Changes that are worth a look on any model, because random starts hardly ever resemble them."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from alma.rows import row_mean, spread

_FEW_CHANNELS = 4
"""The most channels that are taken for colours, as in RGBA. With more, no colour shift is tried."""


def patterns(inputs: Tensor) -> Iterator[Tensor]:
    """Yield directions, the likeliest first. Each is also worth trying the other way."""
    shape, ones = inputs.shape[1:], torch.ones_like(inputs[:1])
    yield ones  # a shift of every value
    yield inputs - spread(row_mean(inputs), inputs)  # a change of contrast
    if len(shape) < 2:  # the columns of a row have no order
        return
    channels = shape[0] if 1 < shape[0] <= _FEW_CHANNELS else 0
    for channel in range(channels):
        yield ones.index_fill(1, ones.new_tensor([channel]).long(), -1)  # a shift of colour
    for cycles, axis in itertools.product((0.5, 1.0), range(2, inputs.ndim)):
        places = (torch.arange(inputs.shape[axis]).to(inputs) + 0.5) / inputs.shape[axis]
        wave = torch.cos(2 * math.pi * cycles * places)
        yield ones * wave.reshape(-1, *[1] * (inputs.ndim - axis - 1))  # a slow wave

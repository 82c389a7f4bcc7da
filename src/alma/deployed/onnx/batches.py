"""Give a batch of any size to a graph that takes only one size."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Run = Callable[[Mapping[str, Tensor]], list[Tensor]]


def filled_up(inputs: Tensor, size: int) -> Tensor:
    """Repeat the last input until the count is a multiple of `size`."""
    missing = -len(inputs) % size
    if not missing:
        return inputs
    return torch.cat([inputs, *[inputs[-1:]] * missing])


def parts_of(feeds: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    if count == 1:
        return [dict(feeds)]
    columns = zip(*(tensor.chunk(count) for tensor in feeds.values()), strict=True)
    return [dict(zip(feeds, column, strict=True)) for column in columns]


def in_parts(run: Run, feeds: Mapping[str, Tensor], count: int) -> list[Tensor]:
    """Cut the feeds into `count` batches, and join their outputs."""
    if count == 1:
        return run(feeds)
    columns = zip(*map(run, parts_of(feeds, count)), strict=True)
    return [torch.cat(torch.atleast_1d(column)) for column in columns]

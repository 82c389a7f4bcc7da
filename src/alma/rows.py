"""Operations on a batch that treat each row (one image, vector or signal) by itself."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def row_sum(batch: Tensor) -> Tensor:
    # Reducing over dimensions, not flattening, spares channels-last tensors a copy.
    return batch.sum(tuple(range(1, batch.ndim))) if batch.ndim > 1 else batch


def row_mean(batch: Tensor) -> Tensor:
    return row_sum(batch) / (batch.numel() // len(batch))


def row_norm(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(batch[..., None], dim=tuple(range(1, batch.ndim + 1)))


def row_max(batch: Tensor) -> Tensor:
    return batch.reshape(len(batch), -1).amax(1)


def spread(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value per row so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def tiled(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat the values until they fill `shape`, as a window's do a whole incident."""
    sides = [1] * (len(shape) - values.ndim) + list(values.shape)
    repeats = [math.ceil(wanted / side) for wanted, side in zip(shape, sides, strict=True)]
    return values.tile(repeats)[tuple(map(slice, shape))]


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on every part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator_for(*parts: object) -> torch.Generator:
    """Return a private CPU generator, so that draws are the same on every device."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def normal_rows(shape: Sequence[int], indices: Sequence[int], *parts: object) -> Tensor:
    """Draw one row for each index, whatever its batch. Small rows share a generator, for speed."""
    each = max(1, 2**12 // math.prod(shape))
    blocks, places = (torch.tensor(indices) // each).unique(return_inverse=True)
    drawn = [torch.randn(each, *shape, generator=generator_for(*parts, b)) for b in blocks.tolist()]
    return torch.stack(drawn)[places, torch.tensor(indices) % each]


def evenly_spaced(count: int, most: int) -> list[int]:
    """Pick up to `most` indices below `count`, since sorted data is unlike its first rows."""
    taken = min(count, most)
    return [position * count // taken for position in range(taken)]


def marked(marks: Tensor) -> Tensor:
    """Return the numbers of the rows that are true."""
    return torch.nonzero(marks)[:, 0]


def joined(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the batches' tensors, name by name."""
    listed = list(parts)
    return {name: torch.cat([part[name] for part in listed]) for name in listed[0]}

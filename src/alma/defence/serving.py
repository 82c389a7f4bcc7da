"""Train on small crops of pictures at the scale at which they are served."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from alma.data import Samples
from alma.notes import Conversion, Note
from alma.rows import generator_for

_FEWEST_CROPS = 4000
_MOST_CACHED_VALUES = 2**26


def cached(samples: Samples) -> Samples:
    """Keep data that is small enough in memory, since training reads each row many times."""
    if len(samples) * samples.values_each > _MOST_CACHED_VALUES:
        return samples
    rows = torch.cat(list(samples.chunks()))
    return replace(samples, read=lambda indices: rows[list(indices)])


def crops_of(served: Samples, sides: Sequence[int], count: int | None, seed: int) -> Samples:
    """Each picture gives equally many, and they follow each other."""
    each, whole = math.ceil((count or _FEWEST_CROPS) / len(served)), cached(served)

    def one(index: int) -> Tensor:
        return random_crop(whole.read([index // each]), sides, seed, "crop", index)

    facts = {"count": each * len(served), "height": sides[0], "width": sides[1]}
    note = Note.of(Conversion.SERVED_CROPS, served=_as_text(served.shape[1:]), **facts)
    return replace(
        served,
        count=each * len(served),
        shape=(served.shape[0], *sides),
        read=lambda indices: torch.cat([one(index) for index in indices]),
        name=lambda index: f"{served.name(index // each)} (crop {index})",
        path_of=lambda index: served.path_of(index // each),
        source_of=lambda index: served.source_of(index // each),
        notes=(*served.notes, note),
        known_digest=f"{served.digest()} {seed}",
        with_alpha=None,
        served=whole,
    )


def random_crop(pictures: Tensor, sides: Sequence[int], *seed: object) -> Tensor:
    draws = generator_for(*seed)
    for axis, side in zip((2, 3), sides, strict=True):
        first = int(torch.randint(pictures.shape[axis] - side + 1, (), generator=draws))
        pictures = pictures.narrow(axis, first, side)
    return pictures


def pictures_of(crops: Samples, rows: Sequence[int], trained: Sequence[int] = ()) -> list[int]:
    """Return the served pictures of some crops, without those of `trained` if any are left."""
    assert crops.served is not None
    each = len(crops) // len(crops.served)
    own, seen = ({row // each for row in part} for part in (rows, trained))
    return sorted(own - seen or own)


def _as_text(sides: Sequence[int]) -> str:
    return f"{sides[1]}×{sides[0]}"

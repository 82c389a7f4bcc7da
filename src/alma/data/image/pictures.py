"""Many pictures as samples: at one size, at their own, or as random crops."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from alma.data.data_options import OWN, DataOptions
from alma.data.folders import name_in
from alma.data.image.decoded import Decoded
from alma.data.image.pixels import read_picture
from alma.data.samples import Samples, check_size, fit, fitting_note, median_side, to_channels
from alma.errors import AlmaError
from alma.notes import Conversion, Note, NotesByName
from alma.progress import Progress
from alma.rows import generator_for

_SMALLEST_CROP = 0.4
_OVER_WHITE = b"Transparent pictures were laid over white"
"""A part of the data's digest, since the same file over another ground is another input."""


def open_pictures(
    paths: list[Path], root: Path, reading: DataOptions, progress: Progress
) -> Samples:
    """Decode every file once now, so that a bad one is named before any work is done."""
    check_size("The size", reading.crops or 1, (3, *(reading.sides or ())))
    digest = hashlib.sha256(repr((reading.crops, reading.crops and reading.seed)).encode())
    digest.update(str(reading.pixel_range or "").encode())
    readable: list[Path] = []
    shapes, remarks = [], NotesByName()
    transparent = []
    most = len(paths) if reading.crops else min(reading.limit or len(paths), len(paths))
    for path in paths:
        name = name_in(root, path)
        with remarks.skipping(name, reading.skip_unreadable):
            picture = read_picture(path, reading.pixel_range)
            remarks.add(name, picture.notes)
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
            if picture.with_alpha is not None:
                transparent.append(len(readable))
                digest.update(_OVER_WHITE)
            readable.append(path)
            shapes.append(tuple(picture.pixels.shape))
        progress(len(readable) / most)
        if len(readable) == most:
            break
    if not readable:
        raise AlmaError(
            f"{root} holds no readable picture. Name a folder of PNG, JPEG, WAV or FLAC files, "
            "or the file of a table or an array."
        )

    @lru_cache(maxsize=1)
    def source_of(index: int) -> Decoded:
        return read_picture(readable[index], reading.pixel_range)

    def load(index: int) -> Tensor:
        return source_of(index).pixels[None]

    samples = as_samples(shapes, load, lambda index: name_in(root, readable[index]), reading)
    samples = replace(samples, path_of=readable.__getitem__)
    samples = replace(samples, source_of=source_of, transparent=transparent)
    if reading.crops:
        samples = _cropped(samples, load, reading)
    notes = (*samples.notes, *remarks.notes())
    return replace(samples, notes=notes, files=paths, known_digest=digest.hexdigest())


def as_samples(
    shapes: Sequence[tuple[int, ...]],
    load: Callable[[int], Tensor],
    name: Callable[[int], str],
    reading: DataOptions,
) -> Samples:
    """`load` gives one picture, as 1 × C × H × W."""
    sizes, channels = [(height, width) for _, height, width in shapes], max(shapes)[0]
    other = next((index for index, size in enumerate(sizes) if size != sizes[0]), None)
    may_differ = reading.mixed_sizes and not reading.crops
    own = reading.size == OWN or (reading.size is None and may_differ and other is not None)
    if other is not None and reading.size is None and not own:
        first, second = (f"{name(i)} is {sizes[i][1]}×{sizes[i][0]}" for i in (0, other))
        raise AlmaError(
            f"The pictures differ in size: {first} and {second}. "
            "Give the size that the model expects, such as --size 64."
        )
    size = reading.sides or sizes[0]
    for index in range(len(sizes)) if own else ():
        check_size(name(index), 1, (channels, *sizes[index]))

    def read(indices: Sequence[int]) -> Tensor:
        pictures = (load(index) if own else fit(load(index), size) for index in indices)
        return torch.cat([to_channels(picture, channels) for picture in pictures])

    notes = () if own or set(sizes) == {size} else (fitting_note(size, sizes),)
    samples = Samples(len(sizes), (channels, *size), read, reading.bounded, name, notes)
    samples = replace(samples, shorter_side=median_side(sizes))
    return replace(samples, own_size=own, sizes=sizes if own and other else (), decoded=True)


def _cropped(whole: Samples, load: Callable[[int], Tensor], reading: DataOptions) -> Samples:
    total, (channels, height, width) = reading.crops or 1, whole.shape

    def source(index: int) -> int:
        return index * len(whole) // total

    def one(index: int) -> Tensor:
        square = _random_square(load(source(index)), generator_for(reading.seed, "crop", index))
        return to_channels(fit(square, (height, width)), channels)

    facts = {"count": total, "smallest": _SMALLEST_CROP, "pictures": len(whole)}
    note = Note.of(Conversion.RANDOM_CROPS, width=width, height=height, **facts)
    return replace(
        whole,
        count=min(total, reading.limit or total),
        read=lambda indices: torch.cat([one(index) for index in indices]),
        name=lambda index: f"{whole.name(source(index))} (crop {index})",
        path_of=lambda index: whole.path_of(source(index)),
        source_of=lambda index: whole.source_of(source(index)),
        notes=(note,),
    )


def _random_square(picture: Tensor, generator: torch.Generator) -> Tensor:
    height, width = picture.shape[-2:]
    share, down, across = torch.rand(3, generator=generator).tolist()
    side = max(1, round(min(height, width) * (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * share)))
    top, left = round(down * (height - side)), round(across * (width - side))
    return picture[..., top : top + side, left : left + side]

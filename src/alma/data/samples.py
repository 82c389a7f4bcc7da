"""Numbered inputs, and the limits on them."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from alma.data.image.decoded import Decoded
from alma.data.table.table import Table
from alma.errors import AlmaError
from alma.notes import Caution, Conversion, Note
from alma.progress import Progress, silent
from alma.rows import evenly_spaced

if TYPE_CHECKING:
    from alma.data.table.incidents import IncidentTable

MOST_VALUES_EACH = 4 * 4096 * 4096
MOST_ROWS = 100_000_000


def check_size(what: str, count: int, shape: Sequence[int]) -> None:
    if count < 1 or min(shape, default=1) < 1:
        raise AlmaError(f"{what} holds no data. Give at least one image or row.")
    if math.prod(shape) > MOST_VALUES_EACH:
        raise AlmaError(
            f"{what} gives inputs of shape {tuple(shape)}, over the limit of {MOST_VALUES_EACH:,} "
            "values each (4 × 4096 × 4096). Use a smaller --size."
        )
    if count > MOST_ROWS:
        raise AlmaError(f"{what} has {count:,} rows, over the limit of {MOST_ROWS:,}. Use --limit.")


@dataclass(frozen=True)
class Samples:
    count: int
    shape: tuple[int, ...]
    read: Callable[[Sequence[int]], Tensor]
    bounded: bool
    name: Callable[[int], str] = str
    notes: tuple[Note, ...] = ()
    """What was done to the data on the way in, for the report."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    known_digest: str = ""
    files: Sequence[Path] = ()
    table: Table | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)
    """The threat's keywords that the data itself sets: those of a table's columns, or bounds."""
    sample_rate: int | None = None
    """Set for sounds, which are channels × time."""
    path_of: Callable[[int], Path | None] = field(default=lambda index: None)
    """The picture or sound file that an input came from."""
    source_of: Callable[[int], Decoded | None] = field(default=lambda index: None)
    """That picture file, decoded."""
    transparent: Sequence[int] = ()
    """The picture files that have pixels which are not opaque."""
    layout: str | None = None
    """As the user gave it."""
    own_size: bool = False
    """Whether the user asked for, or needs, each picture as it is."""
    sizes: Sequence[tuple[int, int]] = ()
    """The last two sides of each input, only where they differ. `shape` is then the first one's."""
    windows: "Samples | None" = None
    """Where an input is an incident: all the table's windows, which are what the model reads."""
    served: "Samples | None" = None
    """Where the inputs are crops for training: the whole pictures, as they are served."""
    shorter_side: int | None = None
    """Where pictures were resized: the median of their shorter sides before."""
    decoded: bool = False
    """Whether alma made the pixels, and so may give them the channels that a model wants."""
    with_alpha: "Samples | None" = None
    """The same RGBA pictures with all four channels, for a model that takes those."""

    def __post_init__(self) -> None:
        check_size("The data", self.count, self.shape)

    def __len__(self) -> int:
        return self.count

    @property
    def values_each(self) -> int:
        return math.prod(self.shape)

    @property
    def are_pictures(self) -> bool:
        return self.bounded and len(self.shape) == 3 and self.shape[0] in (1, 3)

    @property
    def mixed(self) -> bool:
        return bool(self.sizes)

    def shape_of(self, index: int) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.sizes[index]) if self.sizes else self.shape

    @property
    def incidents(self) -> "IncidentTable":
        assert self.windows is not None
        return cast("IncidentTable", self.table)

    @property
    def for_model(self) -> "Samples":
        """The inputs of single passes, on which the model is examined."""
        return self.windows or self

    def take(self, indices: Sequence[int]) -> Tensor:
        """Return a private copy of some rows, checked."""
        if self.mixed and len({self.sizes[index] for index in indices}) > 1:
            raise AlmaError(
                "The pictures differ in size, and this needs several at once. "
                "Give one size for all, such as --size 64."
            )
        rows = self.read(indices)
        if not rows.isfinite().all():
            first = indices[int((~rows.isfinite()).reshape(len(rows), -1).any(1).nonzero()[0])]
            raise AlmaError(
                f"Input {self.name(first)} holds NaN or infinity. Remove or fill those."
            )
        if self.bounded:
            check_range(rows)
        return rows

    @property
    def probed(self) -> list[int]:
        """The few rows on which a model is examined."""
        if self.own_size:
            return [0]
        return evenly_spaced(self.count, 4 if self.values_each <= 2**15 else 2)

    def probe(self) -> Tensor:
        return self.take(self.probed)

    def chunks(self, progress: Progress = silent) -> Iterator[Tensor]:
        size = 1 if self.mixed else max(1, 2**18 // self.values_each)
        for first in range(0, self.count, size):
            yield self.take(range(first, min(first + size, self.count)))
            progress(min(1, (first + size) / self.count))

    def digest(self) -> str:
        """Identify the contents. Reading them all also finds bad values before any work is done."""
        digest = hashlib.sha256(f"{self.count} {self.shape} {self.known_digest}".encode())
        if self.windows:
            digest.update(self.incidents.digest())
        digest.update(b"".join(repr(size).encode() for size in self.sizes))
        for chunk in () if self.known_digest else self.chunks():
            digest.update(chunk.cpu().numpy().tobytes())
        return digest.hexdigest()

    def subset(self, indices: Sequence[int]) -> "Samples":
        sizes = [self.sizes[index] for index in indices] if self.sizes else []
        return replace(
            self,
            count=len(indices),
            shape=self.shape_of(indices[0]) if sizes else self.shape,
            sizes=sizes if len(set(sizes)) > 1 else (),
            path_of=lambda row: self.path_of(indices[row]),
            source_of=lambda row: self.source_of(indices[row]),
            transparent=np.flatnonzero(np.isin(indices, self.transparent)).tolist(),
            with_alpha=None,
            read=lambda rows: self.read([indices[row] for row in rows]),
            name=lambda row: self.name(indices[row]),
            known_digest="",
            table=self.table and self.table.subset(indices),
        )

    def resized(self, size: tuple[int, int]) -> "Samples":
        """Return these pictures at one size."""
        return replace(
            self,
            shape=(self.shape[0], *size),
            shorter_side=self.shorter_side or median_side(self.sizes or [self.shape[1:]]),
            read=lambda rows: torch.cat([fit(self.read([row]), size) for row in rows]),
            notes=(*self.notes, fitting_note(size, self.sizes or [self.shape[1:]])),
            own_size=False,
            sizes=(),
            with_alpha=None,
        )

    def with_channels(self, channels: int) -> "Samples":
        if not self.are_pictures or channels == self.shape[0]:
            return self
        if channels not in (1, 3):
            raise AlmaError(f"--channels is {channels}, which pictures cannot have. Choose 1 or 3.")
        note = Note(Caution.COLOUR if channels == 1 else Conversion.GREY_COPIED)
        return replace(
            self,
            shape=(channels, *self.shape[1:]),
            read=lambda rows: to_channels(self.read(rows), channels),
            notes=(*self.notes, note),
        )


def check_range(rows: Tensor) -> None:
    low, high = float(rows.min()), float(rows.max())
    if low < 0 or high > 1:
        remedy = (
            "Divide them by 255"
            if low >= 0 and 2 < high <= 255
            else "Undo any normalisation and give it to the model (value_range, mean, std)"
        )
        raise AlmaError(
            f"The data has values in [{low:.7g}, {high:.7g}], but images must lie in [0, 1]. "
            f"{remedy}, or for raw numbers set value_range=None (--value-range none)."
        )


def to_channels(images: Tensor, channels: int) -> Tensor:
    if images.shape[1] == channels:
        return images
    if channels == 3:
        return images.repeat(1, 3, 1, 1)
    red, green, blue = images.split(1, dim=1)
    # ITU-R 601 luma, arranged so that a grey pixel keeps its value exactly.
    return (green + 0.299 * (red - green) + 0.114 * (blue - green)).clamp(0, 1)


def fit(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Crop the centre to the proportions of `size`, and resize to it."""
    height, width = images.shape[-2:]
    if (height, width) == size:
        return images
    scale = min(height / size[0], width / size[1])
    tall, wide = max(1, round(scale * size[0])), max(1, round(scale * size[1]))
    top, left = (height - tall) // 2, (width - wide) // 2
    centre = images[..., top : top + tall, left : left + wide]
    resized = interpolate(centre, size, mode="bilinear", antialias=True)
    return resized.clamp(centre.min(), centre.max())  # undoes rounding only


def median_side(sizes: Sequence[Sequence[int]]) -> int:
    return int(np.median([min(size) for size in sizes]))


def fitting_note(size: tuple[int, int], sizes: Iterable[Sequence[int]]) -> Note:
    """Say what `fit` does to pictures of these `sizes`."""
    is_whole = all(height * size[1] == width * size[0] for height, width in sizes)
    return Note.of(Conversion.RESIZED if is_whole else Caution.EDGES, height=size[0], width=size[1])

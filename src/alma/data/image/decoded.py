"""One decoded picture, and the scaling of values that have over 8 bits."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from alma.errors import AlmaError
from alma.notes import Caution, Conversion, Note

MOST_PIXELS = 178_956_970
"""Pillow's own limit."""

Range = tuple[float, float] | None


@dataclass(frozen=True)
class Decoded:
    pixels: Tensor
    """C × H × W in [0, 1], with 1 or 3 channels, upright and over white."""
    with_alpha: np.ndarray | None = None
    """H × W × (C + 1) in [0, 1], before it was laid over white. None if all is opaque."""
    deep: bool = False
    """Whether the file has over 8 bits."""
    unread: tuple[Note, ...] = ()
    profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    credits: dict[str, str] = field(default_factory=dict)
    """Its Artist and its Copyright."""

    @property
    def notes(self) -> tuple[Note, ...]:
        if self.with_alpha is None:
            return self.unread
        return (*self.unread, Note(Conversion.OVER_WHITE))


def further(frames: str, which: str = "after the first") -> Note:
    return Note.of(Caution.FRAMES, frames=frames, which=which)


def too_large(what: str) -> AlmaError:
    return AlmaError(f"{what} is over the limit of 178 megapixels. Shrink it.")


def scaled(values: np.ndarray, known: Range, what: str) -> np.ndarray:
    """Map the `known` range to [0, 1], or ask for it."""
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise AlmaError(f"{what} holds NaN or infinity. Fill those, or use --skip-unreadable.")
    if known is None or least < known[0] or most > known[1]:
        against = f"beyond {known[0]:g} to {known[1]:g}" if known else "and does not give its range"
        raise AlmaError(
            f"{what} has values from {least:.10g} to {most:.10g}, {against}. Say which values are "
            f"black and white, as in --pixel-range={min(0, np.floor(least)):.0f},"
            f"{max(1, np.ceil(most)):.0f}."
        )
    if values.dtype == np.uint8:
        return values.astype(np.float32) / 255
    return ((values.astype(np.float64) - known[0]) / (known[1] - known[0])).astype(np.float32)

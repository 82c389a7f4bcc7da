"""The options that say how data is read."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any

from alma.errors import AlmaError, choose, require_positive

WINDOW_LAYOUTS = ("ntc", "nct")
"""Inputs, then time and columns in either order."""
LAYOUTS = ("nchw", "nhwc", "nhw", "chw", "hwc", "hw", "raw", *WINDOW_LAYOUTS)
OWN = "own"


@dataclass(frozen=True)
class DataOptions:
    """How to turn a source into rows."""

    bounded: bool = True
    """Whether values are pixels in [0, 1], as against raw numbers."""
    size: Annotated[
        Any,
        "Centre-crop and resize pictures to this side, or these two; or keep their size, with own. "
        "For sounds, the length in samples.",
    ] = None
    """Height and width once checked, or "own"."""
    channels: Annotated[
        int | None, "1 for grey or mono, 3 for colour, 2 for stereo. The default is the model's."
    ] = None
    layout: Annotated[str | None, f"An array's or a window's axes: {', '.join(LAYOUTS)}."] = None
    limit: Annotated[int | None, "Use only the first so many inputs."] = None
    crops: Annotated[int | None, "Use so many random squares of the pictures in all."] = None
    skip_unreadable: Annotated[bool, "Leave out broken files or rows, and say so."] = False
    seed: int = 0
    columns: Annotated[Any, "A CSV file of the model's columns, their scaling and limits."] = None
    """A path, or in Python also a DataFrame or a list of names."""
    scaling: tuple[Any, Any] | None = None
    """The mean and the std of each column, where the model brings a scaler of its own."""
    window: Annotated[int | None, "The model reads so many consecutive rows of a table."] = None
    stride: Annotated[int | None, "The rows between the starts of windows, as it is served."] = None
    group: Annotated[str | None, "The column that names each row's incident."] = None
    decimal: Annotated[str | None, "A table's decimal mark, where it is unclear: . or ,"] = None
    pixel_range: Annotated[Any, "For pictures of over 8 bits: their range, such as 0,4095."] = None
    mixed_sizes: bool = False
    """Whether pictures of unequal sizes, with no `size`, keep their own or are refused."""
    sample_rate: Annotated[int | None, "For sounds, in Hz. The default is the model's."] = None

    def __post_init__(self) -> None:
        for name in ("limit", "crops", "channels", "window", "stride", "sample_rate"):
            require_positive(f"--{name.replace('_', '-')}", getattr(self, name))
        if self.window and self.window > 1 and self.stride is None:
            raise AlmaError(
                "--window needs --stride, since a wrong guess would make the detector look safe. "
                "If its window slides by one row, give --stride 1. If the windows do not overlap, "
                f"give --stride {self.window}."
            )
        if self.stride not in (None, 1) and self.window is None:
            raise AlmaError("--stride needs --window. Give the rows that the model reads at once.")
        if self.layout is not None:
            choose("layout", self.layout, LAYOUTS)
        if self.decimal is not None and self.decimal not in (".", ","):
            raise AlmaError(f"--decimal is {self.decimal!r}. Give a point or a comma.")
        if self.size is not None:
            object.__setattr__(self, "size", _checked_size(self.size))
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", _checked_range(self.pixel_range))
        if self.size == OWN:
            self.refuse("pictures at their own size", "crops")

    @property
    def sides(self) -> tuple[int, int] | None:
        """The height and width to resize to, if any."""
        return None if self.size == OWN else self.size

    def refuse(self, what: str, *options: str) -> None:
        """Refuse options that would otherwise do nothing."""
        for name in options:
            if getattr(self, name) is not None:
                raise AlmaError(f"--{name.replace('_', '-')} does not apply to {what}. Omit it.")


def parse_size(text: str | None) -> tuple[int, int] | str | None:
    if text is None or text == OWN:
        return text
    match = re.fullmatch(r"(\d{1,9})(?:[x×](\d{1,9}))?", text.strip().lower())
    if match is None:
        raise AlmaError(
            f"--size is {text!r}. Give a side such as 64, WIDTHxHEIGHT such as 96x64, or own."
        )
    return int(match[2] or match[1]), int(match[1])


def _checked_size(size: Any) -> Any:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if isinstance(size, str) and size == OWN:
        return OWN
    if isinstance(size, str) or len(sides) != 2:
        raise AlmaError(f'size is {size!r}. Give a side, (height, width) or "own".')
    for side in sides:
        require_positive("--size", side)
    return sides


def _checked_range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise AlmaError(f"--pixel-range is {given!r}. Give LOW,HIGH, such as 0,4095.")
    return low, high

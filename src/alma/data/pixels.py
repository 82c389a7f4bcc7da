"""One picture as a viewer shows it, decoded by Pillow."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from alma.data import tiffs
from alma.errors import AlmaError, first_line

OVER_WHITE = "Transparent pictures were laid over white"
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_GREY = ("1", "L", "LA", "La")
_TAG = ExifTags.Base

Range = tuple[float, float] | None


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    # Pillow warns from 89 megapixels and refuses from 179; only the refusal is our limit.
    with _explained(str(path)), warnings.catch_warnings(action="ignore"):
        Image.init()
        with Image.open(path, formats=[f for f in _FORMATS if f in Image.OPEN]) as picture:
            yield picture


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except AlmaError:
        raise
    except Image.DecompressionBombError as error:
        raise AlmaError(f"{what} is over the limit of 178 megapixels. Shrink it.") from error
    except (OSError, SyntaxError, ValueError, AssertionError) as error:
        is_tiff = what.lower().endswith((".tif", ".tiff"))
        hint = tiffs.UNKNOWN if is_tiff and isinstance(error, UnidentifiedImageError) else ""
        raise AlmaError(
            f"{what} is truncated or not a readable picture ({first_line(error)}). {hint}"
            "Replace it, or leave such files out with --skip-unreadable."
        ) from error


def decode(path: Path, pixel_range: Range = None) -> Tensor:
    """Return the picture upright, as 1 × C × H × W in [0, 1], with 1 or 3 channels."""
    with opened(path) as picture:
        return pixels_of(picture, str(path), pixel_range)[None]


def examine(path: Path, pixel_range: Range) -> tuple[tuple[int, ...], list[str]]:
    """Decode a file, and return its shape and remarks on what was changed or not read."""
    with opened(path) as picture:
        pixels, remarks = pixels_and_remarks(picture, str(path), pixel_range)
    return tuple(pixels.shape), remarks


def pixels_and_remarks(
    picture: Image.Image, what: str, pixel_range: Range
) -> tuple[Tensor, list[str]]:
    with _explained(what):
        remarks = list(_storage_remarks(picture))  # first, as decoding forgets how it was stored
        pixels = pixels_of(picture, what, pixel_range)
    return pixels, remarks + [OVER_WHITE] * is_transparent(picture)


def _has_more(picture: Image.Image) -> bool:
    try:
        return getattr(picture, "is_animated", False)
    except (OSError, IndexError):  # a GIF that breaks off in its second frame
        return True
    except ValueError:  # the user has closed its file
        return False


def _storage_remarks(picture: Any) -> Iterator[str]:
    tags, tiles = getattr(picture, "tag_v2", {}), getattr(picture, "tile", ())
    stored = str(tiles[0][3]) if tiles else ""
    if _has_more(picture):
        word = {"TIFF": "pages", "MPO": "images (frames)"}.get(picture.format, "frames")
        yield f"All {word} {'but one' if picture.tell() else 'after the first'} were left out of"
    wide = picture.format == "PNG" and ";16" in stored
    wide |= picture.format == "PPM" and bool(re.search(r", (\d{4,}|511)\)", stored))  # its maxval
    if not is_deep(picture) and (wide or max(tags.get(_TAG.BitsPerSample, (8,))) > 8):
        yield "All but the upper 8 bits were left out of"
    if picture.format == "PPM" and tiles and picture.fp and _has_second_image(picture, wide):
        yield "All images after the first were left out of"
    yield from tiffs.unread_parts(tags)


def _has_second_image(picture: Any, wide: bool) -> bool:
    """Netpbm's binary files may be joined end to end."""
    bits = {"1": 1, "I": 16, "F": 32}.get(picture.mode, 16 if wide else 8) * len(picture.getbands())
    picture.fp.seek(picture.tile[0][2] + (picture.width * bits + 7) // 8 * picture.height)
    return bool(re.match(rb"P[4-6]\s", picture.fp.read(3)))


def pixels_of(picture: Image.Image, what: str, pixel_range: Range = None) -> Tensor:
    """Return C × H × W in [0, 1], upright and over white. `picture` is left as it is."""
    tiffs.refuse_garbled(getattr(picture, "tag_v2", None), what)
    upright = ImageOps.exif_transpose(picture)
    if is_deep(picture):
        return torch.from_numpy(_deep(upright, picture, what, pixel_range))[None]
    if upright.has_transparency_data:
        white = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(white, with_alpha(upright))
    return as_tensor(upright.convert("L" if picture.mode in _GREY else "RGB"))


def as_tensor(picture: Image.Image) -> Tensor:
    array = np.atleast_3d(np.array(picture))
    return torch.from_numpy(array).permute(2, 0, 1).contiguous().float().div_(255)


def with_alpha(picture: Image.Image) -> Image.Image:
    return (picture.convert("LA") if picture.mode == "La" else picture).convert("RGBA")


def is_transparent(picture: Image.Image) -> bool:
    if is_deep(picture) or not picture.has_transparency_data:
        return False
    return with_alpha(picture).getchannel("A").getextrema() != (255, 255)


def is_deep(picture: Image.Image) -> bool:
    """Whether `convert` would clip the values, or misread their sign."""
    signed = 2 in getattr(picture, "tag_v2", {}).get(_TAG.SampleFormat, ())
    return picture.mode.startswith("I") or picture.mode == "F" or signed


def _deep(upright: Image.Image, picture: Image.Image, what: str, given: Range) -> np.ndarray:
    tags, values = getattr(picture, "tag_v2", {}), np.asarray(upright)
    if picture.mode == "L":
        values = values.view(np.int8)
    elif picture.mode == "I" and tags and tags.get(_TAG.SampleFormat, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow has no unsigned mode of 32 bits
    known = given or _stated_range(picture, tags)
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
    shown = (values.astype(np.float64) - known[0]) / (known[1] - known[0])
    if tags.get(_TAG.PhotometricInterpretation) == 0 and picture.mode != "L":
        shown = 1 - shown  # min-is-white, which Pillow inverts only up to 8 bits
    if "transparency" in picture.info:
        shown[values == picture.info["transparency"]] = 1
    return shown.astype(np.float32)


def _stated_range(picture: Image.Image, tags: Any) -> Range:
    if picture.mode.startswith("I;16") or (
        picture.mode == "I" and picture.format in ("PPM", "PNG")
    ):
        return 0, 2 ** tags.get(_TAG.BitsPerSample, (16,))[0] - 1
    if picture.mode == "F":
        return 0, 1
    low, high = (
        np.ravel(tags.get(tag, 0))[0] for tag in (_TAG.SMinSampleValue, _TAG.SMaxSampleValue)
    )
    return (float(low), float(high)) if low < high else None

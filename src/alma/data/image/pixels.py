"""One picture as a viewer shows it."""

import html
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from alma.data.image.decoded import Decoded, Range, further, scaled, too_large
from alma.data.image.deep_pixels import read_deep
from alma.errors import AlmaError, first_line
from alma.file_kinds import require_kind
from alma.notes import Note

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000")
_KINDS = ("png", "apng", "jpg", "webp", "bmp", "gif", "tif", "avif", "jpx")
_GREY = ("1", "L", "LA", "La")
_TAG = ExifTags.Base
_SKIP = "leave such files out with --skip-unreadable."


def read_picture(path: Path, pixel_range: Range = None) -> Decoded:
    with _explained(str(path), path):
        if deep := read_deep(path, pixel_range):
            return deep
        # Pillow warns from 89 megapixels and refuses from 179; only the refusal is our limit.
        with warnings.catch_warnings(action="ignore"):
            Image.init()
            with Image.open(path, formats=[f for f in _FORMATS if f in Image.OPEN]) as picture:
                return _decoded(picture, str(path), pixel_range)


def decode(path: Path, pixel_range: Range = None) -> Tensor:
    """Return the picture upright, as 1 × C × H × W in [0, 1], with 1 or 3 channels."""
    return read_picture(path, pixel_range).pixels[None]


def from_pillow(picture: Image.Image, what: str, pixel_range: Range) -> Decoded:
    """Read a user's image. One that is opened and not yet decoded is read as its file would be."""
    with _explained(what):
        name = getattr(picture, "filename", "")
        is_unread = name and getattr(picture, "tile", None) and not picture.tell()
        deep = read_deep(Path(name), pixel_range) if is_unread else None
        return deep or _decoded(picture, what, pixel_range)


@contextmanager
def _explained(what: str, path: Path | None = None) -> Iterator[None]:
    try:
        yield
    except AlmaError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large(what) from error
    except (OSError, SyntaxError, ValueError, AssertionError) as error:
        if path is not None and path.suffix.lower() not in (".pbm", ".pgm", ".ppm", ".pnm"):
            require_kind(path, _KINDS, f"Save it as PNG or JPEG, or {_SKIP}")
        raise AlmaError(
            f"{what} is truncated or not a readable picture ({first_line(error)}). "
            f"Replace it, or {_SKIP}"
        ) from error


def _decoded(picture: Image.Image, what: str, pixel_range: Range) -> Decoded:
    """`picture` is left as it is."""
    remarks = tuple(_further_frames(picture))
    upright = ImageOps.exif_transpose(picture)
    deep, with_alpha = picture.mode.startswith("I") or picture.mode == "F", None
    mode = "L" if picture.mode in _GREY else "RGB"
    if deep:
        known = pixel_range or {"F": (0, 1), "I": None}.get(picture.mode, (0, 65535))
        pixels = torch.from_numpy(scaled(np.asarray(upright), known, what))[None]
    elif upright.has_transparency_data:
        rgba = (upright.convert("LA") if upright.mode == "La" else upright).convert("RGBA")
        if rgba.getchannel("A").getextrema() != (255, 255):
            with_alpha = np.asarray(rgba.convert(f"{mode}A"), np.float32) / 255
        white = Image.new("RGBA", upright.size, "white")
        pixels = as_tensor(Image.alpha_composite(white, rgba).convert(mode))
    else:
        pixels = as_tensor(upright.convert(mode))
    profile = picture.info.get("icc_profile")
    return Decoded(pixels, with_alpha, deep, remarks, profile, _dpi(picture), _credits(picture))


def as_tensor(picture: Image.Image) -> Tensor:
    array = np.atleast_3d(np.array(picture))
    return torch.from_numpy(array).permute(2, 0, 1).contiguous().float().div_(255)


def _further_frames(picture: Image.Image) -> Iterator[Note]:
    try:
        has_more = getattr(picture, "is_animated", False)
    except (OSError, IndexError):  # a GIF that breaks off in its second frame
        has_more = True
    except ValueError:  # the user has closed its file
        has_more = False
    if has_more:
        word = {"TIFF": "pages", "MPO": "images (frames)"}.get(picture.format or "", "frames")
        yield further(word, "but one") if picture.tell() else further(word)


def _dpi(picture: Image.Image) -> tuple[float, float] | None:
    across, down = map(float, picture.info.get("dpi", (0, 0)))
    if not (0 < across < 1e6 and 0 < down < 1e6):
        return None
    is_turned = picture.getexif().get(_TAG.Orientation) in (5, 6, 7, 8)
    return (down, across) if is_turned else (across, down)


def _credits(picture: Image.Image) -> dict[str, str]:
    """Read them from EXIF, from a PNG file's text, or from XMP."""
    exif, text = picture.getexif(), picture.info
    xmp = _xmp_credits(text["xmp"]) if "xmp" in text else {}
    artist = exif.get(_TAG.Artist) or text.get("Author") or text.get("Artist")
    rights = exif.get(_TAG.Copyright) or text.get("Copyright")
    found = {"Artist": artist or xmp.get("Artist"), "Copyright": rights or xmp.get("Copyright")}
    return {name: _as_written(value) for name, value in found.items() if isinstance(value, str)}


def _xmp_credits(packet: bytes | str) -> dict[str, str]:
    text = packet if isinstance(packet, str) else packet.decode(errors="replace")
    found = {}
    for name, tag in (("Artist", "creator"), ("Copyright", "rights")):
        if first := re.search(rf"<dc:{tag}>\s*<rdf:\w+>\s*<rdf:li[^>]*>([^<]+)", text):
            found[name] = html.unescape(first[1])
    return found


def _as_written(text: str) -> str:
    """Pillow reads EXIF as Latin-1, and most programs write it as UTF-8."""
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return text

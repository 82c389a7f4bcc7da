"""TIFF, Netpbm and colour of over 8 bits, through OpenImageIO. Pillow cuts or garbles some."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import OpenImageIO as oiio
import tifffile
import torch

from alma.data.image.decoded import MOST_PIXELS, Decoded, Range, further, scaled, too_large
from alma.notes import Caution, Note

_MIN_IS_WHITE, _GREY, _RGB, _CMYK = 0, 1, 2, 5
"""Values of TIFF's photometric interpretation."""
_STRAIGHT_ALPHA = "oiio:UnassociatedAlpha"
_DOTS_AN_INCH = {"in": 1, "inch": 1, "cm": 2.54, "meter": 0.0254, "m": 0.0254}


def read_deep(path: Path, pixel_range: Range) -> Decoded | None:
    """Return the picture, or None if it is one for Pillow."""
    if not str(path).isprintable():  # the library opens no name that is not valid Unicode
        with TemporaryDirectory(prefix="alma-") as scratch:
            return _read(Path(shutil.copy(path, Path(scratch, "picture"))), str(path), pixel_range)
    return _read(path, str(path), pixel_range)


def _read(path: Path, what: str, pixel_range: Range) -> Decoded | None:
    settings = oiio.ImageSpec()
    settings[_STRAIGHT_ALPHA] = 1
    file = oiio.ImageInput.open(str(path), settings)
    if file is None:
        oiio.geterror()  # or it would be printed at exit
        return None
    try:
        spec, kind = oiio.ImageSpec(file.spec()), file.format_name()
        if not _is_ours(kind, spec):
            return None
        if spec.width * spec.height * spec.depth * max(spec.nchannels // 4, 1) > MOST_PIXELS:
            raise too_large(what)
        stored = file.read_image("unknown")
        if stored is None:
            raise OSError(file.geterror())
    finally:
        file.close()
    stated, remarks = _about_tiff(path) if kind == "tiff" else (None, [])
    if kind == "pnm" and re.search(rb"(?s).P[4-6]\s+\d+\s+\d+\s", path.read_bytes()):
        remarks.append(further("images"))
    upright = _upright(stored.reshape(-1, *stored.shape[-3:])[0], spec.get("Orientation", 1))
    return _decoded(upright, spec, what, pixel_range, stated, remarks)


def _is_ours(kind: str, spec: Any) -> bool:
    if kind == "tiff":  # the rest arrive rounded or half turned, and Pillow reads them well
        plain = spec.get("tiff:PhotometricInterpretation") in (_MIN_IS_WHITE, _GREY, _RGB, _CMYK)
        return plain and "jpeg" not in spec.get("compression", "")
    return kind == "pnm" or (kind in ("png", "jpeg2000") and spec.format.size() > 1)


def _about_tiff(path: Path) -> tuple[Range, list[Note]]:
    """Return the range that the file states, and a remark if it holds more than one picture."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        ends = [page.tags.valueof(name, 0) for name in ("SMinSampleValue", "SMaxSampleValue")]
        has_more = sum(series.size for series in file.series) > page.size or page.imagedepth > 1
    low, high = float(np.min(ends[0])), float(np.max(ends[1]))
    remarks = [further("pages")] if has_more else []
    return (low, high) if low < high else None, remarks


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation == 1:
        return values
    buffer = oiio.ImageBuf(np.ascontiguousarray(values))
    buffer.orientation = orientation
    turned: Any = oiio.ImageBufAlgo.reorient(buffer).get_pixels(buffer.spec().format)
    return turned


def _decoded(
    values: np.ndarray, spec: Any, what: str, given: Range, stated: Range, remarks: list[Note]
) -> Decoded:
    photometric, alpha = spec.get("tiff:PhotometricInterpretation"), spec.alpha_channel
    count = 1 if photometric in (_MIN_IS_WHITE, _GREY) or spec.nchannels < 3 else 3
    if spec.nchannels > count + (alpha >= count):
        remarks.append(Note(Caution.EXTRA_SAMPLES))
    deep = values.dtype != np.uint8
    full = _full_scale(values.dtype)
    if given and values.dtype == np.uint16 and photometric is not None:
        # Fewer bits arrive stretched to 16, and the user speaks of the stored values.
        stretch = 65535 / (2 ** spec.get("oiio:BitsPerSample", 16) - 1)
        colours = scaled((values[..., :count] / stretch).round(), given, what)
    else:
        colours = scaled(values[..., :count], (given if deep else None) or full or stated, what)
    if photometric == _MIN_IS_WHITE and deep:  # up to 8 bits, the library has inverted it
        colours = 1 - colours
    with_alpha = None
    if alpha >= count and full and (values[..., alpha] != full[1]).any():
        cover = scaled(values[..., alpha, None], full, what)
        if not spec.get(_STRAIGHT_ALPHA) and photometric is not None:
            colours = (colours / np.where(cover > 0, cover, 1)).clip(0, 1)
        with_alpha = np.concatenate([colours, cover], -1)
        colours = (colours * cover + 1 - cover).clip(0, 1)
        colours = colours if deep else (colours * 255).round() / 255
    pixels = torch.from_numpy(colours).permute(2, 0, 1).contiguous()
    profile = spec.get("ICCProfile")
    credits = {name: spec[name] for name in ("Artist", "Copyright") if spec.get(name)}
    profile = None if profile is None else bytes(profile)
    return Decoded(pixels, with_alpha, deep, tuple(remarks), profile, _dpi(spec), credits)


def _full_scale(dtype: np.dtype[Any]) -> Range:
    if dtype.kind == "f":
        return 0, 1
    return (0, np.iinfo(dtype).max) if dtype in (np.uint8, np.uint16) else None


def _dpi(spec: Any) -> tuple[float, float] | None:
    factor = _DOTS_AN_INCH.get(spec.get("ResolutionUnit"))
    across, down = spec.get("XResolution"), spec.get("YResolution")
    if not (factor and across and down):
        return None
    if spec.get("Orientation", 1) > 4:
        across, down = down, across
    return factor * across, factor * down


def deep_png(values: np.ndarray, like: Decoded) -> bytes:
    """Encode H × W × C values in [0, 1] at 16 bits, with the tags of `like`."""
    height, width, channels = values.shape
    spec = oiio.ImageSpec(width, height, channels, "uint16")
    spec.alpha_channel = channels - 1 if channels in (2, 4) else -1
    for name, value in _tags(like):
        spec[name] = value
    if like.profile:
        profile = np.frombuffer(like.profile, np.uint8)
        spec.attribute("ICCProfile", oiio.TypeDesc(f"uint8[{len(profile)}]"), profile)
    with TemporaryDirectory(prefix="alma-") as scratch:
        path = Path(scratch, "copy.png")
        file: Any = oiio.ImageOutput.create(str(path))
        levels = (values.clip(0, 1) * 65535).round().astype(np.uint16, order="C")
        if not (file.open(str(path), spec) and file.write_image(levels) and file.close()):
            raise OSError(file.geterror())
        return path.read_bytes()


def _tags(like: Decoded) -> Iterator[tuple[str, Any]]:
    yield _STRAIGHT_ALPHA, 1
    yield "oiio:ColorSpace", "unknown"  # or the file would claim to be sRGB
    yield from like.credits.items()
    if like.dpi:
        yield from zip(("XResolution", "YResolution"), map(float, like.dpi), strict=True)
        yield "ResolutionUnit", "inch"

"""An attacked picture as a PNG file that can stand in for its source."""

import io
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import torch
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from alma.data.image.decoded import Decoded
from alma.data.image.deep_pixels import deep_png
from alma.data.samples import Samples, to_channels


def copy_names(samples: Samples) -> list[str]:
    """Name each copy as its source, with the suffix .png. Names that would clash keep both."""
    names = [
        PurePosixPath(samples.name(index) if samples.path_of(index) else f"{index:06}")
        for index in range(len(samples))
    ]
    # Counted as a file system that ignores case would.
    wanted = Counter(str(name.with_suffix(".png")).casefold() for name in names)
    copies, taken = [], set()
    for name in names:
        copy = str(name.with_suffix(".png"))
        if wanted[copy.casefold()] > 1 and name.suffix.lower() != ".png":
            copy = f"{name}.png"
        while copy.casefold() in taken:
            copy += ".png"
        taken.add(copy.casefold())
        copies.append(copy)
    return copies


def png_of(attacked: Tensor, source: Decoded | None) -> bytes:
    """Encode one picture in [0, 1] with its source's transparency, depth, profile and credits.

    No other tag is kept, since any of them may tell where the picture was taken.
    """
    like = source or Decoded(attacked)
    values = attacked.detach().cpu().float().permute(1, 2, 0).numpy()
    # Bytes 16 to 20 name the profile's colour space. One for CMYK says nothing of RGB values.
    if like.profile and like.profile[16:20] != (b"GRAY" if len(attacked) == 1 else b"RGB "):
        like = replace(like, profile=None)
    if like.with_alpha is not None:
        values = _with_transparency(values, like.with_alpha)
    return deep_png(values, like) if like.deep else _png(values, like)


def _with_transparency(attacked: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Take the opaque pixels from the attack, which has changed no others."""
    colours, alpha = torch.from_numpy(source[..., :-1]), source[..., -1:]
    colours = to_channels(colours.permute(2, 0, 1)[None], attacked.shape[2])
    merged = np.where(alpha == 1, attacked, colours[0].permute(1, 2, 0).numpy())
    return np.concatenate([merged, alpha], -1)


def _png(values: np.ndarray, like: Decoded) -> bytes:
    levels = (values * 255).round().clip(0, 255).astype(np.uint8)
    copy = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    # Some programs look for credits in EXIF, and others in PNG's own text.
    exif, text = Image.Exif(), PngInfo()
    for name, value in like.credits.items():
        exif[ExifTags.Base[name]] = value.encode()
        text.add_text("Author" if name == "Artist" else name, value)
    content = io.BytesIO()
    tags = {"exif": exif, "pnginfo": text} if like.credits else {}
    copy.save(content, "PNG", icc_profile=like.profile, dpi=like.dpi, **tags)
    return content.getvalue()

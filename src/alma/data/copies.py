"""An attacked picture as a PNG file that can stand in for its source."""

import io
from collections import Counter
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from alma.data.pixels import is_deep, is_transparent, opened, pixels_of, with_alpha
from alma.data.samples import Samples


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


def write_copy(path: Path, attacked: Tensor, source: Path | None) -> None:
    """Write `png_of` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + ".alma-partial")
    try:
        unfinished.write_bytes(png_of(attacked, source))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def png_of(attacked: Tensor, source: Path | None) -> bytes:
    """Encode one picture, of bytes or in [0, 1], at 8 bits; at 16 if it is grey and had over 8."""
    values = attacked.detach().cpu().reshape(attacked.shape[-3:])
    values = values.float() if values.is_floating_point() else values / 255
    levels = (values * 255).round_().clamp_(0, 255).byte()
    copy, profile = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy()), None
    if source is not None:
        with opened(source) as picture:
            profile = picture.info.get("icc_profile")
            if is_deep(picture) and len(levels) == 1:
                copy = Image.fromarray(
                    (values[0].clamp(0, 1) * 65535).round().numpy().astype(np.uint16)
                )
            elif is_transparent(picture):
                copy = _with_transparency(copy, levels, picture)
    # Bytes 16 to 20 name the profile's colour space. One for CMYK says nothing of RGB values.
    if profile and profile[16:20] != (b"GRAY" if len(levels) == 1 else b"RGB "):
        profile = None
    content = io.BytesIO()
    copy.save(content, "PNG", icc_profile=profile)
    return content.getvalue()


def _with_transparency(copy: Image.Image, levels: Tensor, source: Image.Image) -> Image.Image:
    """Keep the source's alpha, unless that would hide a part of the attack."""
    clean = (pixels_of(source, "The picture") * 255).round().byte()
    original = with_alpha(ImageOps.exif_transpose(source))
    opaque = np.array(original.getchannel("A")) == 255
    if clean.shape != levels.shape or not torch.equal(clean[:, ~opaque], levels[:, ~opaque]):
        return copy
    merged = Image.composite(copy.convert("RGBA"), original, Image.fromarray(opaque))
    return merged.convert("LA") if len(levels) == 1 else merged

"""Picture files, decoded by Pillow."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from alma.data.samples import Reading, Samples, check_range, fit, fitting_note, to_channels
from alma.errors import AlmaError, first_line
from alma.progress import Progress
from alma.rows import generator_for

SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif .jp2".split()  # noqa: SIM905
)
# Pillow reads no HEIC, but skipping a phone's pictures in silence would be worse than an error.
_LISTED = SUFFIXES | {".heic", ".heif"}
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_SMALLEST_CROP = 0.4


def list_pictures(folder: Path) -> list[Path]:
    """Return the pictures below `folder` in a stable order, without hidden files."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if _may_hold_data(Path(parent, name), visited))
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted((p for p in found if p.suffix.lower() in _LISTED), key=lambda p: p.parts)


def _may_hold_data(folder: Path, visited: set[Path]) -> bool:
    run_file = folder / "run.json"
    is_our_output = run_file.is_file() and b'"identity"' in run_file.read_bytes()
    hidden = folder.name.startswith((".", "__MACOSX"))
    return not (hidden or is_our_output or folder.resolve() in visited)


def decode(path: Path) -> Tensor:
    """Return the picture upright, as 1 × C × H × W in [0, 1], with 1 or 3 channels."""
    try:
        with warnings.catch_warnings():
            # Pillow warns from 89 megapixels and refuses from 179; only the refusal is our limit.
            warnings.simplefilter("ignore")
            Image.init()
            with Image.open(
                path, formats=[name for name in _FORMATS if name in Image.OPEN]
            ) as file:
                picture = ImageOps.exif_transpose(file)
                pixels = _pixels(picture)
        check_range(pixels.nan_to_num(2))
    except Image.DecompressionBombError as error:
        raise AlmaError(f"{path} is over the limit of 178 megapixels. Shrink it.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise AlmaError(
            f"{path} is truncated or not a readable picture ({first_line(error)}). "
            "Replace it, or leave such files out with --skip-unreadable."
        ) from error
    return pixels[None]


def _pixels(picture: Image.Image) -> Tensor:
    if picture.mode.startswith("I") or picture.mode == "F":  # convert() would clip these to 8 bits
        values = torch.from_numpy(np.asarray(picture).astype(np.float32))[None]
        return values if picture.mode == "F" else values / 65535
    grey = picture.mode in ("1", "L", "LA")
    array = np.atleast_3d(np.array(picture.convert("L" if grey else "RGB")))
    return torch.from_numpy(array).permute(2, 0, 1).contiguous().float() / 255


def open_pictures(paths: list[Path], root: Path, reading: Reading, progress: Progress) -> Samples:
    """Decode every file once now, so that a bad one is named before any work is done."""
    digest = hashlib.sha256(repr((reading.crops, reading.crops and reading.seed)).encode())
    readable, skipped, sizes, channels = [], [], {}, 1
    most = len(paths) if reading.crops else min(reading.limit or len(paths), len(paths))
    for path in paths:
        try:
            _, depth, height, width = decode(path).shape
        except AlmaError:
            if not reading.skip_unreadable:
                raise
            skipped.append(_name(path, root))
            continue
        digest.update(_name(path, root).encode() + hashlib.sha256(path.read_bytes()).digest())
        readable.append(path)
        sizes[height, width], channels = path, max(channels, depth)
        progress(len(readable) / most)
        if len(readable) == most:
            break
    if not readable:
        raise AlmaError(f"{root} holds no readable picture. Name a folder of PNG or JPEG files.")
    size, notes = reading.size or _only_size(sizes, root), []
    if reading.crops:
        notes.append(
            f"{reading.crops} random squares, each {_SMALLEST_CROP:.0%} to 100% of the shorter "
            f"side, were cut from {len(readable)} pictures and resized to {size[1]}×{size[0]}."
        )
    elif set(sizes) != {size}:
        notes.append(fitting_note(size))
    if skipped:
        more = f" and {len(skipped) - 20} more" if len(skipped) > 20 else ""
        notes.append(f"Unreadable, and left out: {', '.join(skipped[:20])}{more}.")
    total = reading.crops or len(readable)
    last_decoded = lru_cache(maxsize=1)(decode)

    def source(index: int) -> Path:
        return readable[index * len(readable) // total]

    def one(index: int) -> Tensor:
        picture = last_decoded(source(index))
        if reading.crops:
            picture = _random_square(picture, generator_for(reading.seed, "crop", index))
        return to_channels(fit(picture, size), channels)

    def read(indices: Sequence[int]) -> Tensor:
        return torch.cat([one(index) for index in indices])

    def name(index: int) -> str:
        return _name(source(index), root) + (f" (crop {index})" if reading.crops else "")

    count, shape = min(total, reading.limit or total), (channels, *size)
    samples = Samples(count, shape, read, reading.bounded, name, tuple(notes), files=paths)
    return replace(samples, known_digest=digest.hexdigest())


def _name(path: Path, root: Path) -> str:
    # A name that is not UTF-8 could be written to no report.
    return os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")


def _only_size(sizes: dict[tuple[int, int], Path], root: Path) -> tuple[int, int]:
    if len(sizes) > 1:
        first, second = (f"{_name(p, root)} is {w}×{h}" for (h, w), p in list(sizes.items())[:2])
        raise AlmaError(
            f"The pictures differ in size: {first} and {second}. "
            "Give the size that the model expects, such as --size 64."
        )
    return next(iter(sizes))


def _random_square(picture: Tensor, generator: torch.Generator) -> Tensor:
    height, width = picture.shape[-2:]
    share, down, across = torch.rand(3, generator=generator).tolist()
    side = max(1, round(min(height, width) * (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * share)))
    top, left = round(down * (height - side)), round(across * (width - side))
    return picture[..., top : top + side, left : left + side]

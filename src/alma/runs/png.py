"""Attacked images as PNG files that are within budget when read back."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import torch
from PIL import Image
from torch import Tensor

from alma.data.pictures import decode
from alma.rows import row_norm, spread
from alma.search import Attacked
from alma.store.files import write_bytes
from alma.threats.threat import Threat


def can_hold(eps: float) -> bool:
    """Whether an 8-bit file can hold any change within `eps`."""
    return eps * 255 + 1e-6 >= 1


def export(
    batch: Attacked, threat: Threat, names: Sequence[str], folder: Path, number: int
) -> Tensor:
    """Write each original and its attacked form, and return the damage measured on the files.

    The originals are written too, because resized ones lie between the 8-bit levels.
    """
    clean = batch.scorer.clean
    levels = (clean * 255).round()
    change = _whole_levels((batch.adversarial - clean) * 255, threat)
    read_back = []
    for side, images in (("original", levels), ("attacked", (levels + change).clamp(0, 255))):
        paths = [
            folder
            / "png"
            / f"{number:02}-{side}"
            / f"{index:06}-{PurePosixPath(name).stem[:60]}.png"
            for index, name in zip(batch.scorer.indices, names, strict=True)
        ]
        for path, image in zip(paths, images.byte().cpu(), strict=True):
            content = io.BytesIO()
            Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(content, "PNG")
            write_bytes(path, content.getvalue())
        read_back.append(torch.cat([decode(path) for path in paths]).to(clean))
    return replace(batch.scorer, clean=read_back[0]).damage(read_back[1])[0]


def _whole_levels(change: Tensor, threat: Threat) -> Tensor:
    budget = threat.eps * 255
    if threat.norm == "linf":
        most = math.floor(budget + 1e-6)
        return change.round().clamp(-most, most)
    # Rounding can lengthen the change or erase it, so find the largest scale that still fits.
    low, high = change.new_zeros(len(change)), change.new_full((len(change),), 8.0)
    for _ in range(16):
        middle = (low + high) / 2
        fits = row_norm((change * spread(middle, change)).round()) <= budget
        low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    return (change * spread(low, change)).round()

"""Single inputs and outputs, as pictures or as line plots."""

import io
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from alma.report import charts
from alma.report.page import data_uri

_LONGEST_SIDE = 320
_MOST_POINTS = 1000


@dataclass(frozen=True)
class Panel:
    caption: str
    source: str


def as_picture(image: Tensor) -> Image.Image:
    levels = (image.nan_to_num(0, 1, 0).clamp(0, 1) * 255).round().byte()
    shown = Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())
    shown.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return shown


def picture(image: Tensor) -> str:
    content = io.BytesIO()
    as_picture(image).save(content, "PNG")
    return data_uri(content.getvalue(), "png")


def magnified(caption: str, difference: Tensor) -> Panel:
    """Show a difference around mid-grey, stretched to fill the range."""
    sizes = difference.nan_to_num(0, 0, 0).abs().flatten()
    large = float(sizes.kthvalue(1 + int(0.99 * (len(sizes) - 1))).values) or float(sizes.max())
    factor = max(1, round(0.5 / large)) if large > 1e-9 else 1
    return Panel(f"{caption} ×{factor}", picture(0.5 + factor * difference))


def panels(examples: Mapping[str, Tensor], row: int, pictures: bool) -> list[Panel]:
    """Show one case: its two inputs, their two reconstructions, and both differences."""
    parts = ("original", "attacked", "original_output", "attacked_output")
    original, attacked, before, after = (examples[part][row] for part in parts)
    if not pictures:
        return [
            _lines("Input", original, attacked),
            _lines("Reconstruction", before, after),
            _lines("Change to the input", torch.zeros_like(original), attacked - original),
        ]
    return [
        Panel("Original", picture(original)),
        Panel("Attacked", picture(attacked)),
        magnified("Input difference", attacked - original),
        Panel("Original’s output", picture(before)),
        Panel("Attacked output", picture(after)),
        magnified("Output difference", after - before),
    ]


def _lines(caption: str, clean: Tensor, attacked: Tensor) -> Panel:
    """Plot along the longest axis, in the channel that changed most."""
    longest = max(range(clean.ndim), key=lambda axis: clean.shape[axis])
    clean, attacked = (
        t.movedim(longest, -1).reshape(-1, t.shape[longest]) for t in (clean, attacked)
    )
    channel = int((attacked - clean).nan_to_num(0).norm(dim=1).argmax())
    stride = -(-clean.shape[1] // _MOST_POINTS)
    positions = range(0, clean.shape[1], stride)
    figure, axes = charts.new_chart(3.6, 2.3)
    axes.plot(positions, clean[channel, ::stride], color=charts.NOISE, label="original", lw=1.2)
    axes.plot(positions, attacked[channel, ::stride], color=charts.ATTACK, label="attacked", lw=1.2)
    figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside upper right")
    return Panel(
        caption + (f", channel {channel}" if len(clean) > 1 else ""), charts.embedded(figure)
    )

"""Single inputs and their outputs, side by side."""

import io
from collections.abc import Mapping

import torch
from PIL import Image
from torch import Tensor

from alma.report import signals
from alma.report.page import Panel, data_uri
from alma.results import Summary

_LONGEST_SIDE = 320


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


def panels(
    examples: Mapping[str, Tensor], row: int, pictures: bool, summary: Summary | None = None
) -> list[Panel]:
    """Show one case: its two inputs, their two reconstructions, and both differences."""
    if not pictures:
        return signals.plots(examples, row, summary)
    original, attacked, before, after = (examples[part][row] for part in signals.PARTS)
    last = magnified("Output difference", after - before)
    if "target" in examples:
        last = Panel("Target", picture(examples["target"][row]))
    if "flipped" in examples:
        last = Panel("Flipped tokens, in red", picture(_marked(original, examples["flipped"][row])))
    return [
        Panel("Original", picture(original)),
        Panel("Attacked", picture(attacked)),
        magnified("Input difference", attacked - original),
        Panel("Original’s output", picture(before)),
        Panel("Attacked output", picture(after)),
        last,
    ]


def _marked(image: Tensor, places: Tensor) -> Tensor:
    grey = image.mean(0, keepdim=True).expand(3, -1, -1)
    return grey.lerp(torch.tensor([0.9, 0.1, 0.1]).view(3, 1, 1).to(grey), 0.7 * places.to(grey))

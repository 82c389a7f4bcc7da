"""Show a picture and its outputs, side by side."""

import io
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from alma.data.examples import Examples
from alma.data.kind import Kind, Shown
from alma.drawing import Panel, data_uri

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


class Pictures(Kind):
    noun = "pictures"
    value = "pixel"
    column = "pixels"
    is_for_the_senses = True
    footnote = "In the magnified differences, grey means no change."

    def show(self, examples: Examples, row: int) -> Shown:
        """Show its two inputs, their two reconstructions, and both differences."""
        original, attacked, before, after = examples.case(row)
        last = magnified("Output difference", after - before)
        if "target" in examples.details:
            last = Panel("Target", picture(examples.details["target"][row]))
        if "flipped" in examples.details:
            marked = _marked(original, examples.details["flipped"][row])
            last = Panel("Flipped tokens, in red", picture(marked))
        panels = [
            Panel("Original", picture(original)),
            Panel("Attacked", picture(attacked)),
            magnified("Input difference", attacked - original),
            Panel("Original’s output", picture(before), of_output=True),
            Panel("Attacked output", picture(after), of_output=True),
            replace(last, of_output=True),
        ]
        return Shown(panels)


def _marked(image: Tensor, places: Tensor) -> Tensor:
    grey = image.mean(0, keepdim=True).expand(3, -1, -1)
    return grey.lerp(torch.tensor([0.9, 0.1, 0.1]).view(3, 1, 1).to(grey), 0.7 * places.to(grey))

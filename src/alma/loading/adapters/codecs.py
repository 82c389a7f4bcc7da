"""Learned image codecs that follow CompressAI's calling convention."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from alma.errors import raise_if_out_of_memory
from alma.loading.adapters.classes import library_class
from alma.model import Autoencoder
from alma.model.state import borrowed

_STRIDE = 64
_TRANSFORM_LAYER = re.compile(r"g_[as]\.\d+")
_NOTES = (
    "It is a codec in CompressAI's convention. Damage is measured on x_hat; bit rate is ignored.",
    f"Images are padded with black to multiples of {_STRIDE}, and the output is cropped back.",
)


class Codec(nn.Module):
    def __init__(self, codec: nn.Module) -> None:
        super().__init__()
        self.codec = codec

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        rows, columns = -height % _STRIDE, -width % _STRIDE
        top, left = rows // 2, columns // 2
        padded = pad(images, (left, columns - left, top, rows - top))
        return self.codec(padded)["x_hat"][..., top : top + height, left : left + width]


def follows_convention(model: nn.Module) -> bool:
    """Whether `model` is built like a CompressAI codec, and also answers like one."""
    parts = dict(model.named_children()).keys()
    looks_like_one = (
        {"g_a", "g_s"} <= parts
        or "entropy_bottleneck" in parts
        or library_class(model, "compressai", ["CompressionModel"]) is not None
    )
    return looks_like_one and _answers_like_a_codec(model)


def _answers_like_a_codec(model: nn.Module) -> bool:
    analysis = dict(model.named_children()).get("g_a", model)
    first = next((part for part in analysis.modules() if isinstance(part, nn.Conv2d)), None)
    if first is None:
        return False
    blank = first.weight.new_zeros(1, first.in_channels, _STRIDE, _STRIDE)
    try:
        with borrowed(model, blank.device), torch.no_grad():
            returned = model(blank)
    except Exception as error:  # it is then treated as any other module, and fails there
        raise_if_out_of_memory(error)
        return False
    return isinstance(returned, Mapping) and {"x_hat", "likelihoods"} <= returned.keys()


def wrap(codec: nn.Module) -> Autoencoder:
    names = [name for name, _ in codec.named_modules()]
    latent = "codec.g_a" if "g_a" in names else None
    # The entropy model's layers are left out: most of them lead to the bit rate, not the picture.
    layers = [f"codec.{name}" for name in names if _TRANSFORM_LAYER.fullmatch(name)]
    both_halves = {"g_a.0", "g_s.0"} <= set(names)
    wrapped = Autoencoder(Codec(codec), latent=latent, layers=layers if both_halves else None)
    return wrapped.described(*_NOTES)

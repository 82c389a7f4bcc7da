"""Learned image codecs of CompressAI, and others that follow its calling convention."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import first_line, raise_if_out_of_memory, tolerating
from alma.loading.adapters.classes import library_class
from alma.loading.adapters.contexts import rounding_as_deployed
from alma.model import Autoencoder
from alma.model.padding import cropped, least_multiple, padded
from alma.model.restore import borrowed
from alma.rows import generator_for

_TRANSFORM_LAYER = re.compile(r"g_[as]\.\d+")


class Codec(nn.Module):
    """Returns the codec's own dictionary, with `x_hat` at the size of the input."""

    def __init__(self, codec: Any, multiple: int) -> None:
        super().__init__()
        self.codec, self.multiple = codec, multiple

    def forward(self, images: Tensor) -> dict[str, Any]:
        returned = self.codec(padded(images, self.multiple, black=True))
        return {**returned, "x_hat": cropped(returned["x_hat"], images.shape)}


class DeployedCodec(Codec):
    """A codec with `compress` and `decompress`. `x_hat` is what those two would give."""

    def forward(self, images: Tensor) -> dict[str, Any]:
        with rounding_as_deployed(self.codec):
            returned = super().forward(images)
        return returned | {"x_hat": returned["x_hat"].clamp(0, 1)}

    @torch.no_grad()
    def stream_bits(self, images: Tensor) -> Tensor:
        """Return the length of each picture's real bit stream."""
        coder = self._coder()
        streams = (coder.compress(self._ready(image[None]))["strings"] for image in images)
        return torch.tensor([8.0 * _length(stream) for stream in streams], device=images.device)

    @torch.no_grad()
    def received(self, image: Tensor) -> Tensor:
        """Return one picture after the real `compress` and `decompress`."""
        coder = self._coder()
        stream = coder.compress(self._ready(image))
        return cropped(coder.decompress(stream["strings"], stream["shape"])["x_hat"], image.shape)

    def _coder(self) -> Any:
        # A copy, since building the coder's tables changes the model. Coding is done on the CPU.
        coder = copy.deepcopy(self.codec).to("cpu", torch.float32).eval()
        if hasattr(coder, "update"):
            coder.update()
        return coder

    def _ready(self, images: Tensor) -> Tensor:
        return padded(images.to("cpu", torch.float32), self.multiple, black=True)


def _length(strings: Any) -> int:
    return len(strings) if isinstance(strings, bytes) else sum(map(_length, strings))


def adapt(codec: nn.Module) -> Autoencoder | None:
    """Wrap `codec` if it is built like one of CompressAI's, and also answers like one."""
    parts = dict(codec.named_children())
    looks_like_one = (
        {"g_a", "g_s"} <= parts.keys()
        or "entropy_bottleneck" in parts
        or library_class(codec, "compressai", ["CompressionModel"]) is not None
    )
    first = next((m for m in parts.get("g_a", codec).modules() if isinstance(m, nn.Conv2d)), None)
    if not looks_like_one or first is None:
        return None

    def answers(height: int, width: int) -> bool:
        blank = first.weight.new_zeros(1, first.in_channels, height, width)
        with tolerating(Exception):  # it is then treated as any other module, and fails there
            returned = codec(blank)
            is_codec = isinstance(returned, Mapping) and "likelihoods" in returned
            return is_codec and returned["x_hat"].shape == blank.shape
        return False

    with borrowed(codec, first.weight.device), torch.no_grad():
        multiple = least_multiple(answers) or (64 if answers(64, 64) else None)
        return _wrap(codec, multiple, first) if multiple else None


def _wrap(codec: nn.Module, multiple: int, first: nn.Conv2d) -> Autoencoder:
    names = [name for name, _ in codec.named_modules()]
    latent = "codec.g_a" if "g_a" in names else None
    # The entropy model's layers are left out: most of them lead to the bit rate, not the picture.
    layers = [f"codec.{name}" for name in names if _TRANSFORM_LAYER.fullmatch(name)]
    both_halves = {"g_a.0", "g_s.0"} <= set(names)
    deployed = hasattr(codec, "compress") and hasattr(codec, "decompress")
    module = (DeployedCodec if deployed else Codec)(codec, multiple)
    wrapped = Autoencoder(
        module, output="x_hat", latent=latent, layers=layers if both_halves else None
    )
    wrapped.described(
        "It is a codec in CompressAI's convention, and its reconstruction is x_hat.",
        f"Images are padded with black to multiples of {multiple}, and the output is cropped back.",
        units="known",
    )
    if isinstance(module, DeployedCodec):
        if doubt := _doubt(module, first):
            return wrapped.described(warnings=[f"{doubt} The figures are those of its forward."])
        wrapped.described("It is scored as compress and decompress run it, clamped to [0, 1].")
    return wrapped


def _doubt(module: DeployedCodec, first: nn.Conv2d) -> str | None:
    """Set the real coder against our pass, on one small picture."""
    blocks = torch.rand(1, first.in_channels, 4, 4, generator=generator_for("codec"))
    image = nn.functional.interpolate(blocks, 32).to(first.weight)
    try:
        with warnings.catch_warnings(action="ignore"):
            gap = float((module.received(image) - module(image)["x_hat"].cpu()).abs().max())
    except Exception as error:
        raise_if_out_of_memory(error)
        return f"The codec's compress and decompress failed ({first_line(error)})."
    if gap > 1 / 255:
        return f"The codec's compress and decompress differ from its forward, by up to {gap:.2g}."
    return None

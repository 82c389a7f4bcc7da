"""The autoencoders of diffusers: `AutoencoderKL`, `AutoencoderTiny` and `VQModel`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from alma.errors import AlmaError
from alma.loading.adapters.classes import outermost
from alma.model import Autoencoder

_LATENT_AND_NOTE = {
    "AutoencoderKL": ("posterior_mean", "decodes the mean of its posterior"),
    "AutoencoderTiny": ("vae.encoder", "rounds the latent to bytes before it decodes"),
    "VQModel": ("vae.quant_conv", "replaces the latent by the nearest codes before it decodes"),
}
CLASSES = tuple(_LATENT_AND_NOTE)

_PARTS = ("encoder", "quant_conv", "quantize", "post_quant_conv", "decoder")
_BLOCKS = ("Conv2d", "ResnetBlock2D", "Attention", "AutoencoderTinyBlock", "VectorQuantizer")
# Each of these runs a module several times in one pass. With checkpointing on, EncoderTiny also
# skips the rescaling of its input, so a pass with a gradient would compute another function.
_MEMORY_SAVERS = ("use_tiling", "use_slicing", "gradient_checkpointing")
# These models take any size, and a gradient at their nominal 512 or 1,024 pixels is very costly.
_LARGEST_DEFAULT_SIDE = 256


class DiffusersAutoencoder(nn.Module):
    """Run the model's own `forward`, on the whole batch and the whole image at once."""

    def __init__(self, vae: Any, has_posterior: bool) -> None:
        super().__init__()
        self.vae = vae
        # No module of AutoencoderKL returns the mean alone: it comes joined to the log-variance.
        self.posterior_mean = nn.Identity() if has_posterior else None
        widths = vae.config.get("encoder_block_out_channels") or vae.config["block_out_channels"]
        self.stride = 2 ** (len(widths) - 1)

    def forward(self, images: Tensor) -> Any:
        if images.ndim == 4 and any(side % self.stride for side in images.shape[2:]):
            raise AlmaError(
                f"The images are {images.shape[2]}×{images.shape[3]}, but this model needs sides "
                f"that are multiples of {self.stride}. Resize them (--size)."
            )
        with _in_one_piece(self.vae), self._showing_the_mean():
            returned = self.vae(images)
        return getattr(returned, "sample", returned)

    @contextmanager
    def _showing_the_mean(self) -> Iterator[None]:
        """Pass what the decoding half reads through `posterior_mean`, where it can be tapped."""
        with ExitStack() as hooks:
            if (tap := self.posterior_mean) is not None:
                reader = self.vae.post_quant_conv or self.vae.decoder
                hooks.enter_context(
                    reader.register_forward_pre_hook(
                        lambda _, args: (tap(args[0]), *args[1:]), prepend=True
                    )
                )
            yield


@contextmanager
def _in_one_piece(vae: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in vae.modules():
            for flag in _MEMORY_SAVERS:
                if value := vars(module).get(flag):
                    undo.callback(setattr, module, flag, value)
                    setattr(module, flag, False)
        yield


def wrap(vae: Any, kind: str) -> Autoencoder:
    """Wrap `vae`, which is an instance of the class that `kind` names."""
    latent, behaviour = _LATENT_AND_NOTE[kind]
    module = DiffusersAutoencoder(vae, has_posterior=kind == "AutoencoderKL")
    layers = [f"vae.{name}" for name in outermost(vae, _BLOCKS) if name.split(".")[0] in _PARTS]
    notes = [f"It is a diffusers {kind}, which {behaviour}."]
    if getattr(vae, "use_tiling", False):
        notes.append("Its tiling was off for these passes, so the seams of tiles are not audited.")
    wrapped = Autoencoder(module, value_range=(-1, 1), latent=latent, layers=layers)
    return wrapped.described(*notes, input_shape=_default_shape(vae.config, module.stride))


def _default_shape(config: Any, stride: int) -> tuple[int, ...]:
    nominal = config.get("sample_size") or _LARGEST_DEFAULT_SIDE
    sides = (nominal, nominal) if isinstance(nominal, int) else (nominal[0], nominal[-1])
    shrink = max(1, max(sides) / _LARGEST_DEFAULT_SIDE)
    return config["in_channels"], *(max(1, round(s / shrink / stride)) * stride for s in sides)

"""The autoencoders of diffusers: every class of it that has both `encode` and `decode`."""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from alma.errors import AlmaError
from alma.loading.adapters import audio_codecs
from alma.loading.adapters.classes import outermost
from alma.loading.ranges import IMAGENET
from alma.model import Autoencoder
from alma.model.padding import padded

_ROUNDING = {
    "AutoencoderTiny": ("vae.encoder", "rounds the latent to bytes before it decodes"),
    "VQModel": ("vae.quant_conv", "replaces the latent by the nearest codes before it decodes"),
}
"""Classes whose `decode` is not given the latent itself, or changes it first."""
_PARTS = ("encoder", "quant_conv", "quantize", "post_quant_conv", "decoder")
_BLOCKS = ("Conv2d", "ResnetBlock2D", "Attention", "AutoencoderTinyBlock", "VectorQuantizer")
# Each of these runs a module several times in one pass. With checkpointing on, EncoderTiny also
# skips the rescaling of its input, so a pass with a gradient would compute another function.
_MEMORY_SAVERS = ("use_tiling", "use_slicing", "gradient_checkpointing")
_ONLY_IN_TILES = ("AutoencoderKLAllegro",)
# These models take any size, and a gradient at their nominal 512 or 1,024 pixels is very costly.
_LARGEST_DEFAULT_SIDE = 256


class DiffusersAutoencoder(nn.Module):
    """Run the model's own `forward`, on the whole batch and the whole input at once."""

    def __init__(self, vae: Any, kind: type, tap: str | None) -> None:
        super().__init__()
        self.vae, self.tap, self.tiled = vae, tap, kind.__name__ in _ONLY_IN_TILES
        if tap:  # no module returns the mean alone: it comes joined to the log-variance
            self.add_module(tap, nn.Identity())
        self.stride, self.is_for_video = _stride(vae), _is_for_video(vae)

    def forward(self, inputs: Tensor, **arguments: Any) -> Any:
        if audio_codecs.rate_of(self.vae.config) and inputs.ndim == 3:
            hop = audio_codecs.hop_of(self.vae)
            sound = self._decoded(padded(inputs, hop), arguments)
            return audio_codecs.as_long_as(inputs, sound, hop)
        given = inputs[:, :, None] if self.is_for_video and inputs.ndim == 4 else inputs
        self._require_enough_frames(given)
        output = self._decoded(given, arguments)
        if not isinstance(output, Tensor):
            return output
        height, width = inputs.shape[-2:]
        if output.shape[-2:] != (height, width) and (height % self.stride or width % self.stride):
            raise AlmaError(
                f"The images are {height}×{width}, but this model needs sides that are "
                f"multiples of {self.stride}. Resize them (--size)."
            )
        if given.ndim == output.ndim == 5:  # a short video is filled up by repeating its last frame
            output = output[:, :, : given.shape[2]]
        return output if given is inputs else output.squeeze(2)

    def _decoded(self, inputs: Tensor, arguments: dict[str, Any]) -> Any:
        with _in_one_piece(self.vae, self.tiled), self._showing_the_latent():
            returned = self.vae(inputs, **arguments)
        return getattr(returned, "sample", returned)

    def _require_enough_frames(self, video: Tensor) -> None:
        if video.shape[2:3] == (1,) and "clip_length" in self.vae.config:
            raise AlmaError(
                f"{type(self.vae).__name__} decodes clips, and no single picture. Give an array of "
                "videos, as (videos, channels, frames, height, width)."
            )
        if self.tiled and any(map(int.__lt__, video.shape[2:], self.vae.kernel)):
            raise AlmaError(
                f"{type(self.vae).__name__} runs only on tiles of a video, and so takes no less "
                "than {} frames of {}×{}. Give an array of such videos.".format(*self.vae.kernel)
            )

    @contextmanager
    def _showing_the_latent(self) -> Iterator[None]:
        """Pass what the decoding half reads through a module, where it can be tapped."""
        waiting = [self.get_submodule(self.tap)] if self.tap else []

        def shown(args: tuple[Any, ...]) -> tuple[Any, ...]:
            return (waiting.pop()(args[0]), *args[1:]) if waiting and args else args

        with ExitStack() as undo:
            decode = self.vae.decode
            _set(self.vae, "decode", lambda *args, **kw: decode(*shown(args), **kw), undo)
            for name in ("post_quant_conv", "decoder"):  # for a subclass that goes round `decode`
                if isinstance(reader := getattr(self.vae, name, None), nn.Module):
                    undo.enter_context(
                        reader.register_forward_pre_hook(lambda _, args: shown(args), prepend=True)
                    )
            yield


def _set(module: nn.Module, name: str, value: Any, undo: ExitStack) -> None:
    own = vars(module)
    if name in own:
        undo.callback(own.update, {name: own[name]})
    else:
        undo.callback(own.pop, name)
    own[name] = value


@contextmanager
def _in_one_piece(vae: nn.Module, tiled: bool) -> Iterator[None]:
    with ExitStack() as undo:
        for module in vae.modules():
            for flag in _MEMORY_SAVERS:
                if vars(module).get(flag):
                    _set(module, flag, False, undo)
        if tiled:
            _set(vae, "use_tiling", True, undo)
        yield


def wrap(vae: Any, kind: type[Any]) -> Autoencoder:
    """Wrap `vae`, which is an instance of the library's class `kind`."""
    sampling = inspect.signature(kind.forward).parameters.get("sample_posterior")
    tap, behaviour = "latent", "decodes its latent as its own forward does"
    if sampling and not sampling.default:
        tap, behaviour = "posterior_mean", "decodes the mean of its posterior"
    latent, behaviour = _ROUNDING.get(kind.__name__, (tap, behaviour))
    module = DiffusersAutoencoder(vae, kind, tap if latent == tap else None)
    notes = [f"It is a diffusers {kind.__name__}, which {behaviour}."]
    if getattr(vae, "use_tiling", False) and not module.tiled:
        notes.append("Its tiling was off for these passes, so the seams of tiles are not audited.")
    if audio_codecs.rate_of(vae.config):
        return audio_codecs.described(
            Autoencoder(module, value_range=None, latent=latent), vae, *notes
        )
    if module.is_for_video:
        notes.append("A picture is given to it as a video of one frame.")
    wrapped = Autoencoder(module, latent=latent, layers=_layers(vae), **_units(vae, kind))
    return wrapped.described(*notes, input_shape=_default_shape(module), units="guessed")


def _units(vae: Any, kind: type) -> dict[str, Any]:
    """Return the library's usual range, unless the model's config or its documentation differ."""
    if re.search("imagenet-normali[sz]ed", kind.__doc__ or "", re.IGNORECASE):
        return {"mean": IMAGENET[0], "std": IMAGENET[1]}
    # RAE normalises for itself. Only aMUSEd, whose pipeline does not normalise, looks codes up.
    unsigned = "encoder_norm_mean" in vae.config or vae.config.get("lookup_from_codebook")
    return {"value_range": (0, 1) if unsigned else (-1, 1)}


def _layers(vae: nn.Module) -> list[str] | None:
    """Name the blocks of a model that is made of the usual ones. Any other has all its layers."""
    halves = {type(getattr(vae, half, None)).__name__ for half in ("encoder", "decoder")}
    if halves not in ({"Encoder", "Decoder"}, {"EncoderTiny", "DecoderTiny"}):
        return None
    return [f"vae.{name}" for name in outermost(vae, _BLOCKS) if name.split(".")[0] in _PARTS]


def _is_for_video(vae: Any) -> bool:
    if re.search(r"\(batch_size, \w*channels, height, width\)", vae.encode.__doc__ or ""):
        return False  # it has a video's layers, and adds the axis of time itself
    layers = getattr(vae, "encoder", vae).modules()
    return any(isinstance(m, nn.Conv3d) or "3d" in type(m).__name__.lower() for m in layers)


def _stride(vae: Any) -> int:
    config = vae.config
    ratio = vars(vae).get("spatial_compression_ratio") or config.get("spatial_compression_ratio")
    widths = config.get("encoder_block_out_channels") or config.get("block_out_channels")
    return ratio if isinstance(ratio, int) else 2 ** (len(widths or [0]) - 1)


def _default_shape(module: DiffusersAutoencoder) -> tuple[int, ...] | None:
    config, stride = module.vae.config, module.stride
    channels = config.get("out_channels") or config.get("in_channels") or 3
    if isinstance(patch := config.get("patch_size"), int) and channels == 3 * patch**2:
        channels = 3  # the config counts the channels of a whole patch
    if channels not in (1, 3):
        return None
    if side := getattr(getattr(module.vae, "decoder", None), "image_size", None):
        return channels, side, side  # a transformer that writes this size and no other
    nominal = config.get("sample_size") or _LARGEST_DEFAULT_SIDE
    sides = (nominal, nominal) if isinstance(nominal, int) else (nominal[0], nominal[-1])
    shrink = max(1, max(sides) / _LARGEST_DEFAULT_SIDE)
    return channels, *(max(1, round(s / shrink / stride)) * stride for s in sides)

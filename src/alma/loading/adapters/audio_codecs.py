"""Audio codecs: those of transformers, such as Encodec, DAC and Mimi, and what diffusers' share."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from alma.errors import AlmaError
from alma.model import Autoencoder
from alma.model.padding import padded

_OUTPUT = "audio_values"


class AudioCodec(nn.Module):
    """Returns what the codec returns, with a sound as long as the input."""

    def __init__(self, codec: Any) -> None:
        super().__init__()
        # Encodec and Mimi pad for themselves. DAC leaves that to its feature extractor.
        self.codec, self.hop = codec, 1 if hasattr(codec.config, "pad_mode") else hop_of(codec)

    def forward(self, sounds: Tensor, **arguments: Any) -> dict[str, Any]:
        returned = self.codec(padded(sounds, self.hop), return_dict=True, **arguments)
        if _OUTPUT not in returned:
            return dict(returned)
        return {**returned, _OUTPUT: as_long_as(sounds, returned[_OUTPUT], self.hop)}


def wrap(codec: Any) -> Autoencoder:
    has_encoder = isinstance(getattr(codec, "encoder", None), nn.Module)
    latent = "codec.encoder" if has_encoder else None
    wrapped = Autoencoder(AudioCodec(codec), value_range=None, latent=latent, output=_OUTPUT)
    notes = [f"It is a transformers {type(codec).__name__}."]
    if bandwidths := getattr(codec.config, "target_bandwidths", None):
        notes.append(
            f"Unless its arguments name a bandwidth, it runs at its default, from {bandwidths}."
        )
    return described(wrapped, codec, *notes)


def described(wrapped: Autoencoder, model: Any, *notes: str) -> Autoencoder:
    config = model.config
    if _setting(config, "mel_bins"):
        if hasattr(model, "mel_converter"):
            raise AlmaError(
                f"{type(model).__name__} reads a waveform and writes a spectrogram, so it does not "
                "reconstruct its input. Put its vocoder after it in a module, and audit that."
            )
        return wrapped.described(*notes, "It reads and writes spectrograms, as raw arrays.")
    names = ("audio_channels", "dec_out_channels", "num_channels", "in_channels")
    rate, channels = rate_of(config), _setting(config, *names) or 1
    note = f"It reads sound at {rate:,} Hz, {'in mono' if channels == 1 else 'in stereo'}."
    return wrapped.described(*notes, note, sample_rate=rate, audio_channels=channels)


def rate_of(config: Any) -> int | None:
    return _setting(config, "sampling_rate", "sample_rate")


def hop_of(model: Any) -> int:
    """Return how many samples make one position of the latent."""
    names = ("hop_length", "downsampling_ratio")
    own = (vars(model).get(name) for name in names)
    return int(next(filter(None, own), None) or _setting(model.config, *names) or 1)


def as_long_as(inputs: Tensor, sounds: Tensor, hop: int) -> Tensor:
    """Cut the padding off. A decoder with odd strides ends a few samples early, in silence."""
    missing = inputs.shape[-1] - sounds.shape[-1]
    return pad(sounds, (0, missing)) if 0 < missing < hop else sounds[..., : inputs.shape[-1]]


def _setting(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)

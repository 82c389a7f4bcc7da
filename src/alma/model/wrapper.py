"""The public wrapper, which holds a model and what the user has said about it."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.model import returns
from alma.model.state import evaluating


@dataclass(frozen=True)
class Hints:
    """The keywords of `Autoencoder`, checked. Stored digests depend on their order."""

    value_range: tuple[float, float] | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    latent: tuple[str, ...] | None
    layers: tuple[str, ...] | None
    output: int | str | Callable[[Any], Tensor] | None
    surrogates: Mapping[str, Callable[..., Tensor]]
    encoder_only: bool


@dataclass(frozen=True)
class About:
    """What a loader knows of a model."""

    notes: Sequence[str] = ()
    """Sentences for the report."""
    input_shape: Sequence[int] | None = None
    source: dict[str, Any] | None = None
    """The arguments of the `alma.load` call that made it."""
    files: Sequence[Path] = ()
    """The files that it was made from."""
    sample_rate: int | None = None
    audio_channels: int | None = None


class Autoencoder(nn.Module):
    """A model that takes and returns images in [0, 1], whatever it uses inside.

    Give one `module`, or an `encoder` and a `decoder`. All else is guessed where left out, and
    reports list the guesses.

    Args:
        value_range: The range that the model reads and writes. `None` means raw, unbounded data.
        mean, std: Per-channel normalisation that the model expects, applied after `value_range`.
        latent: The name, or names, of the submodules whose output is the latent.
        layers: The names of the submodules to tap. The default is every innermost module.
        output: The index or key of the reconstruction in the return value, or a function of it.
        surrogates: For a submodule's name, a differentiable stand-in for it. The submodule still
            gives the values; the stand-in gives the gradient.
        encoder_only: Search through the encoder alone, and use the decoder only for scoring.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        decoder: nn.Module | None = None,
        *,
        encoder: nn.Module | None = None,
        value_range: tuple[float, float] | None = (0.0, 1.0),
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        latent: str | Sequence[str] | None = None,
        layers: Sequence[str] | None = None,
        output: int | str | Callable[[Any], Tensor] | None = None,
        surrogates: Mapping[str, Callable[..., Tensor]] | None = None,
        encoder_only: bool = False,
    ) -> None:
        super().__init__()
        self.module = _assemble(module, encoder, decoder)
        self.value_range = _checked_range(value_range)
        latents = _names(latent or ("encoder" if decoder is not None else None))
        self.hints = Hints(
            self.value_range, _plain(mean), _plain(std), latents, _names(layers), output,
            dict(surrogates or {}), encoder_only,
        )  # fmt: skip
        self.about = About()
        self._scale, self._shift = _affine(self.value_range, mean, std)
        self._converts = bool((self._scale != 1).any() or (self._shift != 0).any())
        self.output_path: returns.Path | None = None
        for hint in ("latent", "layers", "surrogates"):
            _require_submodules(self.module, hint, getattr(self.hints, hint) or ())

    def forward(self, images: Tensor) -> Tensor:
        """Reconstruct `images`, with the model in evaluation mode."""
        with evaluating(self.module):
            return self.run(images)[0]

    def changed(self, module: nn.Module | None = None, **hints: Any) -> "Autoencoder":
        """Return a wrapper like this one, with some hints or the module changed."""
        changed = Autoencoder(self.module if module is None else module, **vars(self.hints) | hints)
        changed.about = self.about
        return changed

    def described(self, *notes: str, **about: Any) -> "Autoencoder":
        """Add to what is known `about` this model."""
        self.about = replace(self.about, notes=(*self.about.notes, *notes), **about)
        return self

    def placement(self) -> tuple[torch.device | None, torch.dtype | None]:
        """Return the device and dtype of the weights, where the model has any."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        return (None, None) if weight is None else (weight.device, weight.dtype)

    def run(self, images: Tensor) -> tuple[Tensor, Any]:
        """Return the reconstruction, and what the module itself returned."""
        device, dtype = self.placement()
        given = images
        if self._converts:
            scale, shift = self._conversion(images)
            given = images * scale + shift
        given = given.to(device=device, dtype=dtype)
        # A copy, because some models normalise their input in place.
        returned = self.module(given.clone())
        output = self._pick(returned, given).reshape(images.shape).to(images)
        return (output - shift) / scale if self._converts else output, returned

    def _conversion(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if len(self._scale) not in (1, images.shape[1]):
            raise AlmaError(
                f"mean and std have {len(self._scale)} values, but the data has "
                f"{images.shape[1]} channels. Give one value, or one per channel."
            )
        # Kept where the images are, so that later passes copy nothing to the device.
        self._scale, self._shift = self._scale.to(images.device), self._shift.to(images.device)
        shape = (-1, *[1] * (images.ndim - 2))
        return self._scale.reshape(shape).to(images), self._shift.reshape(shape).to(images)

    def _pick(self, returned: Any, given: Tensor) -> Tensor:
        choice = self.hints.output
        if callable(choice):
            output = choice(returned)
        elif choice is not None:
            output = returns.follow(returned, (choice,))
        else:
            if self.output_path is None:
                self.output_path = returns.find_reconstruction(returned, given)
            output = returns.follow(returned, self.output_path)
        if not isinstance(output, Tensor) or not _can_reconstruct(output, given):
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise AlmaError(
                f"The model turns an input of shape {tuple(given.shape)} into {found}, which is "
                "not a reconstruction. Use a size that it was built for (--size), or pick "
                "another return value (output=...)."
            )
        return output


class _Pair(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        code = self[0](input)
        # An encoder that returns (mean, log-variance), or a distribution, is decoded at its mean.
        return self[1](code if isinstance(code, Tensor) else returns.first_tensor(code))


def _assemble(
    module: nn.Module | None, encoder: nn.Module | None, decoder: nn.Module | None
) -> nn.Module:
    parts = [part for part in (module, encoder, decoder) if part is not None]
    for part in parts:
        if not isinstance(part, nn.Module):
            raise AlmaError(f"The model is a {type(part).__name__}. Give a torch.nn.Module.")
    if len(parts) == 2 and decoder is not None:
        return _Pair(OrderedDict(encoder=parts[0], decoder=decoder))
    if len(parts) == 1 and module is not None:
        return module
    raise AlmaError("Autoencoder needs one whole module, or both an encoder and a decoder.")


def _can_reconstruct(output: Tensor, given: Tensor) -> bool:
    # Flattened or squeezed outputs are common; permuted ones would be scrambled by a reshape.
    reshaped = output.ndim != given.ndim and output.numel() == given.numel()
    return output.shape == given.shape or reshaped


def _plain(values: Any) -> tuple[float, ...] | None:
    if values is None:
        return None
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())


def _names(names: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return (names,) if isinstance(names, str) else tuple(names) if names else None


def _checked_range(value_range: tuple[float, float] | None) -> tuple[float, float] | None:
    if value_range is None:
        return None
    if len(value_range) != 2 or not -torch.inf < value_range[0] < value_range[1] < torch.inf:
        raise AlmaError(f"value_range is {value_range}. Give (low, high), such as (-1, 1).")
    return float(value_range[0]), float(value_range[1])


def _affine(value_range: tuple[float, float] | None, mean: Any, std: Any) -> list[Tensor]:
    """Return the scale and shift that turn the user's units into the model's."""
    low, high = value_range or (0.0, 1.0)
    centre = torch.as_tensor(0.0 if mean is None else mean, dtype=torch.float64).flatten().cpu()
    width = torch.as_tensor(1.0 if std is None else std, dtype=torch.float64).flatten().cpu()
    if not (width > 0).all() or len({len(centre), len(width)} - {1}) > 1:
        raise AlmaError("mean and std must have one value or one per channel, with std above 0.")
    return list(torch.broadcast_tensors((high - low) / width, (low - centre) / width))


def _require_submodules(model: nn.Module, hint: str, names: Sequence[str]) -> None:
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name.partition("#")[0] not in known:
            raise AlmaError(
                f"{hint} names {name!r}, which the model does not have. Use a name from "
                f"named_modules(), such as: {', '.join(known[:12])}."
            )

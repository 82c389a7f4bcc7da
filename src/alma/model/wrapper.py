"""The public wrapper, which holds a model and what the user has said about it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from alma.errors import AlmaError, choose, require_positive
from alma.model import returns
from alma.model.assembly import Pair, assemble
from alma.model.feeding import FORMS, arguments_for, checked_arguments, in_batches
from alma.model.hints import (
    About,
    Hints,
    affine,
    checked_range,
    checked_row,
    plain_names,
    plain_numbers,
    require_submodules,
)
from alma.model.integers import FloatGradients, gradient_note, is_quantised
from alma.model.padding import cropped, padded
from alma.model.restore import evaluating, set_mode
from alma.model.scalers import read_scaler
from alma.model.served import Closed, Served

__all__ = ["About", "Autoencoder", "Hints"]

_PIXELS = (0.0, 1.0)
"""The default range. It is compared by identity, to tell it from a (0, 1) that the caller gave."""


class Autoencoder(nn.Module):
    """A model that takes and returns images in [0, 1], whatever it uses inside.

    Give one `module`, or an `encoder` and a `decoder`. Any other function of a batch will do too,
    and is searched by queries. All else is guessed where left out, and reports list the guesses.

    Args:
        value_range: The range that the model reads and writes. `None` means raw, unbounded data.
        mean, std: Per-channel normalisation that the model expects, applied after `value_range`.
        latent: The name, or names, of the submodules whose output is the latent.
        layers: The names of the submodules to tap. The default is every innermost module.
        output: The index or key of the reconstruction in the return value, or a function of it.
        surrogates: For a submodule's name, a differentiable stand-in for it. The submodule still
            gives the values; the stand-in gives the gradient.
        encoder_only: Search through the encoder alone, and use the decoder only for scoring.
        arguments: What else `forward` takes, by name. A tensor, an array or a list has one row
            for each input of the data. Any other value is given as it is.
        form: How the model wants each input: "flat", "channel" (with a new channel axis),
            "no channel", "frame" (as a video of one frame), "channels last" or "time first".
        row: For a model that reconstructs one row of each window: the batch's axis of time, and
            that row's index, as in (1, -1).
        forecast: The model reads all rows of a window but the last, and predicts that one.
        returns_score: The model returns one anomaly score for each input, and no reconstruction.
        scaler: A fitted scaler of scikit-learn, which the data passes first. eps is in its units.
        multiple: Pad height and width, or a sound's length, to multiples of this, and crop back.
        batch: The only batch size that the model takes, or "several" if it fails on one input.
    """

    def __init__(
        self,
        module: nn.Module | Callable[[Any], Any] | None = None,
        decoder: nn.Module | None = None,
        *,
        encoder: nn.Module | None = None,
        value_range: tuple[float, float] | None = _PIXELS,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        latent: str | Sequence[str] | None = None,
        layers: Sequence[str] | None = None,
        output: int | str | Callable[[Any], Tensor] | None = None,
        surrogates: Mapping[str, Callable[..., Tensor]] | None = None,
        encoder_only: bool = False,
        arguments: Mapping[str, Any] | None = None,
        form: str | None = None,
        multiple: int | None = None,
        batch: int | Literal["several"] | None = None,
        row: tuple[int, int] | None = None,
        forecast: bool = False,
        returns_score: bool = False,
        scaler: Any = None,
    ) -> None:
        super().__init__()
        self.module, guess = assemble(module, encoder, decoder)
        self.value_range = checked_range(value_range) if scaler is None else None
        if form is not None:
            choose("form", form, FORMS)
        require_positive("multiple", multiple)
        require_positive("batch", None if batch == "several" else batch)
        halved = isinstance(self.module, Pair) and self.module is not module
        self.hints = Hints(
            self.value_range, plain_numbers("mean", mean), plain_numbers("std", std),
            plain_names(latent or ("encoder" if halved else None)), plain_names(layers), output,
            dict(surrogates or {}), encoder_only, form, multiple, batch, checked_row(row),
            bool(forecast), bool(returns_score),
        )  # fmt: skip
        self.arguments = checked_arguments(arguments)
        self._quantised = is_quantised(self.module)
        notes = (guess, self._quantised and gradient_note(self.module))
        self.about = About(notes=tuple(note for note in notes if note))
        self.described(range_is_named=value_range is not _PIXELS)
        if scaler is not None:
            self.described(scaler=read_scaler(scaler))
        self._scale, self._shift = affine(self.hints)
        self._converts = bool((self._scale != 1).any() or (self._shift != 0).any())
        self.output_path: returns.Path | None = None
        for hint in ("latent", "layers", "surrogates"):
            require_submodules(self.module, hint, getattr(self.hints, hint) or ())

    def forward(self, images: Tensor, indices: Sequence[int] | None = None) -> Tensor:
        """Reconstruct `images`, with the model in evaluation mode. See `run` for `indices`."""
        with evaluating(self.module):
            if not isinstance(self.module, Served):
                return self.run(images, indices)[0]
            served = self.run(images.detach(), indices, served=True)[0]
            if self.is_closed or not (images.requires_grad and torch.is_grad_enabled()):
                return served
            form = self.run(images, indices)[0]
            return served + (form - form.detach())

    @property
    def is_closed(self) -> bool:
        """Whether it has no gradient, and can only be asked."""
        return isinstance(self.module, Closed)

    @property
    def is_served(self) -> bool:
        """Whether code other than its `module`'s forward gives the figures that are reported."""
        return isinstance(self.module, Served) and not self.is_closed

    @property
    def is_inexact(self) -> bool:
        """Whether only the model as it is served can say which of two inputs is worse."""
        return isinstance(self.module, Served) and not self.module.is_exact

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_mode(self.module, mode)
        return self

    def changed(self, module: nn.Module | None = None, **hints: Any) -> "Autoencoder":
        """Return a wrapper like this one, with some hints or the module changed."""
        kept: dict[str, Any] = vars(self.hints) | {"arguments": self.arguments}
        changed = Autoencoder(self.module if module is None else module, **kept | hints)
        restated = {"value_range", "mean", "std"} & hints.keys()
        changed.about = replace(self.about, had_own_call=self.has_own_call)
        if restated:
            changed.described(units="stated", range_is_named=True, range_doubt="")
        return changed

    @property
    def has_own_call(self) -> bool:
        """Whether the user's wrapper does more in a call than `run` does."""
        own_forward = getattr(self.forward, "__func__", None) is not Autoencoder.forward
        hooks = self._forward_hooks or self._forward_pre_hooks
        return bool(own_forward or hooks or self.about.had_own_call)

    def described(self, *notes: str, **about: Any) -> "Autoencoder":
        """Add to what is known `about` this model."""
        self.about = replace(self.about, notes=(*self.about.notes, *notes), **about)
        return self

    def reconstructed(self, inputs: Tensor) -> Tensor:
        """Return the part of `inputs` that the output is to match: all, or one row of a window."""
        if self.hints.returns_score:
            return inputs.new_zeros(len(inputs), 1)
        if self.hints.row is None:
            return inputs
        axis, index = self.hints.row
        return inputs.narrow(axis, index, 1)

    def own_score(self, output: Tensor, returned: Any) -> Tensor | None:
        """Return a detector's score for each input, if the model computes one itself."""
        if self.hints.returns_score:
            return output[:, 0]
        return None if self.about.threshold is None else returned["score"].to(output)

    def stream_bits(self, images: Tensor) -> Tensor | None:
        """Return the length of each input's real bit stream, where the model is a real codec."""
        measure = getattr(self.module, "stream_bits", None)
        if measure is None:
            return None
        scale, shift = self._conversion(images)
        return measure(images * scale + shift)

    def placement(self) -> tuple[torch.device | None, torch.dtype | None]:
        """Return the device and dtype of the weights, where the model has any."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        return (None, None) if weight is None else (weight.device, weight.dtype)

    def run(
        self, images: Tensor, indices: Sequence[int] | None = None, served: bool = False
    ) -> tuple[Tensor, Any]:
        """Return the reconstruction, and what the module itself returned.

        `indices` are the inputs' numbers in the data, which pick their `arguments`. The default
        is the first rows. `served` runs a `Served` model as it is deployed, with no gradient.
        """
        size = self.hints.batch
        if size == "several":
            size = max(2, len(images))
        if size is None or size == len(images):
            return self._run(images, indices, served)

        def part(rows: list[int]) -> tuple[Tensor, Any]:
            return self._run(images[rows], indices and [indices[row] for row in rows], served)

        return in_batches(part, len(images), size)

    def _run(
        self, images: Tensor, indices: Sequence[int] | None, served: bool
    ) -> tuple[Tensor, Any]:
        form = FORMS.get(self.hints.form or "")
        whole = self._in_its_units(images)
        given, target = self._arranged(whole), self.reconstructed(whole)
        shape = target.shape
        arguments = arguments_for(self.arguments, indices, given, len(images))
        returned = self._call(given, arguments, served)
        if self.hints.returns_score:
            return self._pick(returned, target).reshape(shape).to(images), returned
        target = form.apply(target) if form else target
        output = self._pick(returned, target).reshape(target.shape)
        output = (form.undo(output) if form else output).reshape(shape)
        output = cropped(output, self.reconstructed(images).shape).to(images)
        if self._converts:
            scale, shift = self._conversion(images)
            output = (output - shift) / scale
        return output, returned

    def as_it_reads(self, images: Tensor) -> Tensor:
        """Return what the module itself is given for `images`."""
        return self._arranged(self._in_its_units(images))

    def _in_its_units(self, images: Tensor) -> Tensor:
        whole = padded(images, self.hints.multiple) if self.hints.multiple else images
        if not self._converts:
            return whole
        scale, shift = self._conversion(images)
        return whole * scale + shift

    def _arranged(self, given: Tensor) -> Tensor:
        if self.hints.forecast and self.hints.row:
            axis = self.hints.row[0]
            given = given.narrow(axis, 0, given.shape[axis] - 1)
        if self.hints.form:
            given = FORMS[self.hints.form].apply(given)
        return self._as_given(given)

    def _call(self, given: Tensor, arguments: dict[str, Any], served: bool) -> Any:
        try:
            if served and isinstance(self.module, Served):
                return self.module.served(given.detach())
            with FloatGradients() if self._quantised and given.requires_grad else nullcontext():
                # A copy, because some models normalise their input in place.
                return self.module(given.clone(), **arguments)
        # An exit with code 0 would look like an audit that passed.
        except SystemExit as error:
            raise AlmaError(
                f"The model tried to exit, with {error.code!r}. Remove that from its forward."
            ) from error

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

    def _as_given(self, inputs: Tensor) -> Tensor:
        device, dtype = self.placement()
        return inputs.to(device=device, dtype=dtype)

    def _pick(self, returned: Any, given: Tensor) -> Tensor:
        choice = self.hints.output
        if callable(choice):
            output = choice(returned)
        elif choice is not None:
            output = returns.follow(returned, (choice,))
        else:
            if self.output_path is None:
                self.output_path = returns.find_reconstruction(returned, self._as_given(given))
            output = returns.follow(returned, self.output_path)
        if not isinstance(output, Tensor) or not _can_reconstruct(output, given):
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            other = "" if returned is output else " Pick another return value, with output=..."
            raise returns.NoReconstruction(
                f"The model turns an input of shape {tuple(given.shape)} into {found}, which is "
                f"not a reconstruction.{other}",
                output,
            )
        return output


def _can_reconstruct(output: Tensor, given: Tensor) -> bool:
    # Flattened or squeezed outputs are common; permuted ones would be scrambled by a reshape.
    reshaped = output.ndim != given.ndim and output.numel() == given.numel()
    return output.squeeze().shape == given.squeeze().shape or reshaped

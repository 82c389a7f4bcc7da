"""Measure each layer of a model, and its encoder and decoder as wholes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from alma.errors import AlmaError, tolerating
from alma.model import Tracer, Wanted
from alma.model.layout import Tap
from alma.model.nested import map_tensors
from alma.model.returns import first_tensor
from alma.model.tracer import tapping
from alma.paper.conditioning.layer_spectra import attempted_spectrum, layer_spectra
from alma.paper.conditioning.measured import Conditioning, LayerConditioning, Spectrum
from alma.paper.conditioning.spectra import UNKNOWN
from alma.paper.objectives.layer_objectives import layer_weights
from alma.progress import Progress, part_of, silent
from alma.rows import generator_for

Function = Callable[[Tensor], Tensor]

_LATENT_LIKE = 2
"""Where a quantiser blocks the gradient, a nearby tensor stands in for the latent. It may be at
most this many times the latent's size, or it lies too deep within the encoder or decoder."""


def profile(
    tracer: Tracer,
    image: Tensor,
    estimator: str,
    cap: float | None,
    progress: Progress = silent,
    of_layers: bool = True,
    of_halves: bool = True,
) -> Conditioning:
    """Measure every layer, and Eq. 10, at one `image` (a batch of one).

    Either part may be left out. A layer with weights then has NaN for its figures.
    """
    image, taps = image.to(tracer.device), tracer.layers(tracer.searched.output)
    if of_layers:
        spectra = layer_spectra(tracer, taps, image, estimator, part_of(progress, 0, 0.6))
    else:
        spectra = [UNKNOWN if list(tap.module.parameters()) else Spectrum(1, 1) for tap in taps]
    weights = layer_weights([spectrum.kappa for spectrum in spectra], cap)
    layers = tuple(
        LayerConditioning(
            tap.name,
            type(tap.module).__name__,
            "encoder" if depth < tracer.layout.encoder_depth else "decoder",
            spectrum.sigma_max,
            spectrum.sigma_min,
            spectrum.kappa,
            weight,
            spectrum.exact,
        )
        for depth, (tap, spectrum, weight) in enumerate(zip(taps, spectra, weights, strict=True))
    )
    halves = _halves(tracer, image) if of_halves else (None, None)
    progress(1)
    return Conditioning(estimator, layers, *halves, measured=of_layers)


def _halves(tracer: Tracer, image: Tensor) -> tuple[Spectrum | None, Spectrum | None]:
    """Return Eq. 10's Jacobians: of the latent by the input, and of the output by the latent.

    A quantiser's gradient is zero, and would make the Jacobian of the half that holds it zero too.
    An encoder is then measured up to the quantiser, and a decoder from just after it.
    """
    taps = tracer.layout.latents
    if not taps:
        return None, None
    # Each product is a pass through half the model, so a large model gets few.
    size = sum(parameter.numel() for parameter in tracer.model.module.parameters())
    products = 512 if size < 5e6 and image.numel() <= 2**14 and len(taps) == 1 else 96

    def measured(function: Function, point: Tensor, used_only: bool = False) -> Spectrum | None:
        found = attempted_spectrum(function, point, products, used_only)
        return found if found and found.sigma_max > 0 else None

    def encode(images: Tensor) -> Tensor:
        latents = tracer.trace(images, Wanted(output=False), [0]).latents
        return torch.cat([latent.flatten() for latent in latents])

    encoder = measured(encode, image)
    if encoder is None and (before := _up_to_the_block(tracer, image)):
        encoder = measured(before, image)
    if tracer.encoder_only:
        return encoder, None
    with torch.no_grad():
        code = encode(image)
    decoder = measured(partial(_decoded, tracer, image, taps, False), code, used_only=True)
    behind = None if decoder else _behind_the_block(tracer, image)
    if behind and behind[1].numel() <= _LATENT_LIKE * code.numel():
        tap, code = behind
        decoder = measured(partial(_decoded, tracer, image, [tap], True), code, used_only=True)
    return encoder, decoder


def _decoded(
    tracer: Tracer, image: Tensor, taps: Sequence[Tap], before: bool, code: Tensor
) -> Tensor:
    """Return the output, with `code` in place of what `taps` return, or read (`before`)."""
    used = 0

    def substitute(tap: Tap, passed: Any) -> Any:
        nonlocal used
        old = first_tensor(passed)
        assert old is not None
        used += old.numel()
        return _replaced(passed, old, code[used - old.numel() : used].reshape(old.shape).clone())

    with tapping(taps, substitute, before):
        return tracer.trace(image, Wanted(), [0]).output


def _up_to_the_block(tracer: Tracer, image: Tensor) -> Function | None:
    """Return the encoder as far as the last layer that has a slope."""

    def layers(images: Tensor) -> tuple[Tensor, ...]:
        return tracer.trace(images, Wanted(output=False, layers=True), [0]).layers

    with tolerating(RuntimeError, AlmaError):
        point = image.clone().requires_grad_()
        outputs = layers(point.clone())
        sloped = (i for i in reversed(range(len(outputs))) if any(_slopes(outputs[i], [point])))
        depth = next(sloped, None)
        if depth is not None and outputs[depth].numel() <= _LATENT_LIKE * outputs[-1].numel():
            return lambda images: layers(images)[depth]
    return None


def _behind_the_block(tracer: Tracer, image: Tensor) -> tuple[Tap, Tensor] | None:
    """Return the decoder's first layer from whose input the output has a slope, and that input."""
    inputs: dict[Tap, Tensor] = {}
    changes: dict[Tap, Tensor] = {}

    def watch(tap: Tap, given: Any) -> Any:
        if (old := first_tensor(given)) is None:
            return None
        inputs[tap] = old.detach().flatten().clone()
        changes[tap] = torch.zeros_like(old, requires_grad=True)
        return _replaced(given, old, old + changes[tap])

    with (
        tolerating(RuntimeError),
        tapping(tracer.layers()[tracer.layout.encoder_depth :], watch, True),
    ):
        output = tracer.trace(image, Wanted(), [0]).output
        slopes = _slopes(output, list(changes.values()))
        return next(compress(inputs.items(), slopes), None)
    return None


def _slopes(value: Tensor, sources: Sequence[Tensor]) -> list[bool]:
    """Say for each source whether `value` has a gradient other than zero."""
    if not value.requires_grad or not sources:
        return []
    probe = torch.randn(value.shape, generator=generator_for("slopes")).to(value)
    found = torch.autograd.grad(
        (value * probe).sum(), sources, retain_graph=True, allow_unused=True
    )
    return [gradient is not None and bool(gradient.any()) for gradient in found]


def _replaced(passed: Any, old: Tensor, new: Tensor) -> Any:
    return map_tensors(lambda tensor: new if tensor is old else tensor, passed)

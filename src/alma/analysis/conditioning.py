"""Measure each layer of a model, and its encoder and decoder as wholes."""

from typing import Any

import torch
from torch import Tensor

from alma.model import Tracer, Wanted
from alma.model.layer_spectra import attempted_spectrum, layer_spectra
from alma.model.layout import Tap
from alma.model.nested import map_tensors
from alma.model.returns import first_tensor
from alma.model.tracer import tapping
from alma.progress import Progress, part_of, silent
from alma.results import Conditioning, LayerConditioning, Spectrum
from alma.search.objectives import layer_weights


def profile(
    tracer: Tracer, image: Tensor, estimator: str, cap: float | None, progress: Progress = silent
) -> Conditioning:
    """Measure every layer, and Eq. 10, at one `image` (a batch of one)."""
    image, taps = image.to(tracer.device), tracer.layers(tracer.searched.output)
    spectra = layer_spectra(tracer, taps, image, estimator, part_of(progress, 0, 0.6))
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
    encoder, decoder = _halves(tracer, image)
    progress(1)
    return Conditioning(estimator, layers, encoder, decoder)


def _halves(tracer: Tracer, image: Tensor) -> tuple[Spectrum | None, Spectrum | None]:
    """Return Eq. 10's Jacobians: of the latent by the input, and of the output by the latent."""
    taps = tracer.layout.latents
    if not taps:
        return None, None
    # Each product is a pass through half the model, so a large model gets few.
    size = sum(parameter.numel() for parameter in tracer.model.module.parameters())
    products = 512 if size < 5e6 and image.numel() <= 2**14 and len(taps) == 1 else 96

    def encode(images: Tensor) -> Tensor:
        latents = tracer.trace(images, Wanted(output=False), [0]).latents
        return torch.cat([latent.flatten() for latent in latents])

    def decode(code: Tensor) -> Tensor:
        used = 0

        def substitute(tap: Tap, returned: Any) -> Any:
            nonlocal used
            old = first_tensor(returned)
            assert old is not None
            used += old.numel()
            new = code[used - old.numel() : used].reshape(old.shape).clone()
            return map_tensors(lambda tensor: new if tensor is old else tensor, returned)

        with tapping(taps, substitute):
            return tracer.trace(image, Wanted(), [0]).output

    encoder = attempted_spectrum(encode, image, products)
    if tracer.encoder_only:
        return encoder, None
    with torch.no_grad():
        code = encode(image)
    return encoder, attempted_spectrum(decode, code, products, used_only=True)

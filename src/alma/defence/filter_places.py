"""Choose where filters go, and measure what passes there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alma.defence.filters import Place
from alma.errors import AlmaError
from alma.model import Tracer
from alma.model.layout import Tap
from alma.model.tracer import tapping
from alma.paper.conditioning.layer_spectra import layer_spectra

_ILL_CONDITIONED = 3


def choose_places(tracer: Tracer, images: Tensor, names: Sequence[str] | None) -> list[Place]:
    """Take the named layers, or the first layer with weights and the three worst by κ.

    The first is always there: a filter on the input is the only one that sees the perturbation
    before anything has amplified it.
    """
    taps = tracer.layers(tracer.searched.output)
    possible = _measure(tracer, taps, images)
    if names is not None:
        for name in names or ["(nothing)"]:
            if name not in possible:
                raise AlmaError(
                    f"No filter can go before {name!r}. Choose from the layers that "
                    f"`alma conditioning` lists, such as: {', '.join(list(possible)[:8])}."
                )
        return [place for name, place in possible.items() if name in names]
    weighted = [
        t for t in taps if t.name in possible and next(t.module.parameters(), None) is not None
    ]
    if not weighted:
        raise AlmaError("The model has no layer with weights to put a filter before. Name places.")
    spectra = layer_spectra(tracer, weighted, images[:1], "weight")
    worst = sorted(range(1, len(weighted)), key=lambda i: -spectra[i].kappa)[:_ILL_CONDITIONED]
    return [possible[weighted[index].name] for index in sorted([0, *worst])]


def _measure(tracer: Tracer, taps: Sequence[Tap], images: Tensor) -> dict[str, Place]:
    places = {}

    def record(tap: Tap, given: Any) -> None:
        values = next(iter(given[0]), None)
        suits = isinstance(values, Tensor) and values.is_floating_point() and 2 <= values.ndim <= 5
        if suits and tap.name != "model":
            places[tap.name] = Place(tap.name, *_describe(tap.module, given[0][0]))

    with tapping(taps, record, before=True), torch.no_grad():
        tracer.trace(images, tracer.searched, range(len(images)))
    return {tap.name: places[tap.name] for tap in taps if tap.name in places}


def _describe(module: nn.Module, values: Tensor) -> tuple[int, int, float, float]:
    # Three axes are a signal if a convolution reads them, and otherwise tokens.
    signal = any(isinstance(m, nn.Conv1d | nn.ConvTranspose1d) for m in module.modules())
    features_last = isinstance(module, nn.Linear | nn.LayerNorm) or (
        values.ndim == 3 and not signal
    )
    dimensions = 0 if features_last else values.ndim - 2
    scale, centre = torch.std_mean(values.float(), correction=0)
    return dimensions, values.shape[1 if dimensions else -1], float(centre), float(scale) or 1.0

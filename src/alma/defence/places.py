"""Choose where filters go, and measure what passes there."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from alma.defence.filters import Place
from alma.errors import AlmaError
from alma.model import Tracer, Wanted
from alma.model.layer_spectra import layer_spectra
from alma.model.layout import Tap

_ILL_CONDITIONED = 3


def choose_places(tracer: Tracer, images: Tensor, names: Sequence[str] | None) -> list[Place]:
    """Take the named layers, or the first layer with weights and the three worst by κ.

    The first is always there: a filter on the input is the only one that sees the perturbation
    before anything has amplified it.
    """
    taps = tracer.layers(not tracer.encoder_only)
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
    seen: dict[nn.Module, list[Any]] = {tap.module: [] for tap in taps}

    def record(module: nn.Module, args: Any) -> None:
        values = args[0] if args else None
        suits = isinstance(values, Tensor) and values.is_floating_point() and 2 <= values.ndim <= 5
        seen[module].append(_describe(module, args[0]) if suits else None)

    with ExitStack() as hooks, torch.no_grad():
        for module in seen:
            hooks.enter_context(module.register_forward_pre_hook(record))
        tracer.trace(images, Wanted(output=not tracer.encoder_only), range(len(images)))
    own = {tap.name: seen[tap.module][tap.call - 1] for tap in taps if tap.name != "model"}
    return {name: Place(name, *found) for name, found in own.items() if found}


def _describe(module: nn.Module, values: Tensor) -> tuple[int, int, float, float]:
    # Three axes are a signal if a convolution reads them, and otherwise tokens.
    signal = any(isinstance(m, nn.Conv1d | nn.ConvTranspose1d) for m in module.modules())
    features_last = isinstance(module, nn.Linear | nn.LayerNorm) or (
        values.ndim == 3 and not signal
    )
    dimensions = 0 if features_last else values.ndim - 2
    scale, centre = torch.std_mean(values.float(), correction=0)
    return dimensions, values.shape[1 if dimensions else -1], float(centre), float(scale) or 1.0

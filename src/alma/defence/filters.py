"""The adversarial filter plugin: small residual filters in front of a frozen model's layers."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


@dataclass(frozen=True)
class Place:
    """The input of one call of one layer."""

    layer: str
    """The layer's name, with `#2` for its second call."""
    dimensions: int
    """1 to 3 for feature maps. 0 for vectors and tokens, whose features are the last axis."""
    features: int
    centre: float
    scale: float
    """The typical size of the values, so that one learning rate suits every place."""


class Filter(nn.Module):
    """x + strength · (a linear term + a two-layer network). It starts as the identity."""

    strength: Tensor

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, width = place, place.features
        hidden = min(max(width, 16), 64)
        if place.dimensions:
            convolution = _CONVOLUTIONS[place.dimensions]
            # A thin map, such as the image, can afford wide kernels; a deep one cannot.
            wide, narrow = (5, 3) if width <= 8 else (1, 1)
            self.direct: nn.Module = convolution(width, width, wide, padding=wide // 2)
            self.first: nn.Module = convolution(width, hidden, 3, padding=1)
            self.second: nn.Module = convolution(hidden, width, narrow, padding=narrow // 2)
        else:
            self.direct = nn.Linear(width, width) if width <= 256 else _PerFeature(width)
            self.first, self.second = nn.Linear(width, hidden), nn.Linear(hidden, width)
        for parameter in (*self.direct.parameters(), *self.second.parameters()):
            nn.init.zeros_(parameter)
        self.register_buffer("strength", torch.ones(()))

    def forward(self, values: Tensor) -> Tensor:
        normal = (values - self.place.centre) / self.place.scale
        change = self.direct(normal) + self.second(nn.functional.silu(self.first(normal)))
        return values + change * (self.strength * self.place.scale)


class _PerFeature(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        return values * self.gain + self.shift


class Filtered(nn.Module):
    """`base` with a filter at each place. The hooks that insert them last for one call."""

    def __init__(self, base: nn.Module, places: Sequence[Place]) -> None:
        super().__init__()
        self.base, self.places = base, tuple(places)
        self.filters = nn.ModuleList(map(Filter, places))

    def forward(self, images: Tensor, /, **arguments: Any) -> Any:
        calls: Counter[str] = Counter()

        def insert(place: Place, inserted: nn.Module, module: nn.Module, args: Any) -> Any:
            calls[place.layer] += 1
            due = calls[place.layer] == int(place.layer.partition("#")[2] or 1)
            return (inserted(args[0]), *args[1:]) if due else None

        with ExitStack() as hooks:
            for place, inserted in zip(self.places, self.filters, strict=True):
                layer = self.base.get_submodule(place.layer.partition("#")[0])
                hook = partial(insert, place, inserted)
                hooks.enter_context(layer.register_forward_pre_hook(hook, prepend=True))
            returned = self.base(images, **arguments)
        if not calls:
            raise AlmaError(
                "A copy of this model does not call its own layers, so no filter ran. "
                "Reach them through self, and not through a closure or a global."
            )
        return returned

    def set_strength(self, strength: float) -> None:
        for name, buffer in self.filters.named_buffers():
            if name.endswith("strength"):
                buffer.fill_(strength)

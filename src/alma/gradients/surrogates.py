"""Smooth stand-ins for operations that jump: rounding, signs, comparisons and masks.

Each takes a `Site` and the operation's arguments, and returns a tensor that follows the real result
smoothly. Only its derivative is used, unless the search asks for a relaxed pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alma.gradients.sites import Site

StandIn = Callable[..., Tensor | None]


def _staircase(site: Site, z: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Soft rounding (Agustsson and Theis, 2020): the identity when wide, `round` when narrow."""
    sharpness = 0.5 / _width(site, z).clamp(max=10)
    z = z + offset
    edge = z.detach().floor() + 0.5
    return edge + torch.tanh((z - edge) * sharpness) / (2 * torch.tanh(sharpness / 2))


def _width(site: Site, value: Tensor) -> Tensor:
    width = site.width(value)
    assert width is not None  # only sites that ask whether they are blocked can be left alone
    return width


def rounded(site: Site, z: Tensor, decimals: int = 0) -> Tensor:
    return _staircase(site, z * 10.0**decimals) / 10.0**decimals


def floored(site: Site, z: Tensor) -> Tensor:
    return _staircase(site, z, -0.5)


def ceiled(site: Site, z: Tensor) -> Tensor:
    return _staircase(site, z, 0.5)


def truncated(site: Site, z: Tensor) -> Tensor:
    side = z.detach().sign()
    return side * (side * _staircase(site, z, -0.5 * side)).clamp(min=0)


def divided(site: Site, a: Any, b: Any, rounding_mode: str | None = "floor") -> Tensor:
    return floored(site, a / b) if rounding_mode == "floor" else truncated(site, a / b)


def quantised(site: Site, z: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    return (rounded(site, z / scale + zero).clamp(low, high) - zero) * scale


def above(site: Site, a: Any, b: Any = 0) -> Tensor:
    gap = a - b
    return torch.sigmoid(gap / _width(site, gap))


def below(site: Site, a: Any, b: Any = 0) -> Tensor:
    return above(site, b, a)


def level_with(site: Site, a: Tensor, b: Tensor) -> Tensor:
    """For a mask of the values that equal their window's maximum, or the like."""
    gap = a - b
    return 2 * torch.sigmoid(-gap.abs() / _width(site, gap))


def calmed(site: Site, wave: Callable[[Tensor], Tensor], phase: Tensor) -> Tensor | None:
    """Average a sine over logistic shifts, if noise alone turns its phase by over a radian."""
    width = site.width(phase, blocked=lambda movement: movement > 1)
    if width is None:
        return None
    spread = (torch.pi * width).clamp(max=30)
    return wave(phase) * spread / torch.sinh(spread)


def signed(site: Site, z: Tensor) -> Tensor:
    return 2 * above(site, z) - 1


def bucketed(site: Site, z: Tensor, edges: Tensor, **_: Any) -> Tensor | None:
    if edges.ndim != 1 or len(edges) < 1:
        return None
    width = _width(site, z)
    nearest = torch.bucketize(z.detach().contiguous(), edges)
    # Only the edges next to a value matter, so the cost does not grow with their number.
    total = nearest.to(z.dtype)
    for offset in range(-2, 2):
        index = nearest + offset
        step = torch.sigmoid((z - edges[index.clamp(0, len(edges) - 1)]) / width)
        total = total + ((index >= 0) & (index < len(edges))) * (step - float(offset < 0))
    return total


def thresholded(site: Site, z: Tensor, threshold: float, value: float, **_: Any) -> Tensor:
    return value + above(site, z, threshold) * (z - value)


def shrunk(site: Site, z: Tensor, lambd: float = 0.5) -> Tensor:
    return z * above(site, z.abs(), lambd)


def reparameterised(sample: Tensor, mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    """Write a Gaussian sample as a function of its mean and deviation, as `rsample` does."""
    return mean + std * ((sample - mean) / std).detach().nan_to_num(0, 0, 0)


JUMPS: dict[str, StandIn] = {
    "round": rounded,
    "floor": floored,
    "ceil": ceiled,
    "trunc": truncated,
    "fix": truncated,
    "floor_divide": divided,
    "floordiv": divided,
    "remainder": lambda site, a, b: a - b * divided(site, a, b),
    "mod": lambda site, a, b: a - b * divided(site, a, b),
    "fmod": lambda site, a, b: a - b * divided(site, a, b, "trunc"),
    "frac": lambda site, z: z - truncated(site, z),
    "fake_quantize_per_tensor_affine": quantised,
    "sign": signed,
    "sgn": signed,
    "copysign": lambda site, size, z: abs(size) * signed(site, z),
    "heaviside": lambda site, z, values: above(site, z),
    "threshold": thresholded,
    "hardshrink": shrunk,
}
"""Operations whose floating-point result jumps."""

TESTS: dict[str, StandIn] = {
    "gt": above,
    "ge": above,
    "greater": above,
    "greater_equal": above,
    "lt": below,
    "le": below,
    "less": below,
    "less_equal": below,
    "signbit": below,
    "bucketize": bucketed,
    "searchsorted": lambda site, edges, z, **_: bucketed(site, z, edges),
}
"""Operations that turn numbers into truth values or counts."""


def _share(mask: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else mask.float()


def _mixed(mask: Tensor, yes: Any, no: Any) -> Tensor:
    # A branch that is not taken may hold infinity or NaN, which a mask hides and a product spreads.
    share = _share(mask)
    yes, no = (torch.as_tensor(side).to(share).nan_to_num(0, 0, 0) for side in (yes, no))
    return no.lerp(yes, share)


def _either(a: Tensor, b: Tensor) -> Tensor:
    return _share(a) + _share(b) - _share(a) * _share(b)


_BOOLEAN: dict[str, Callable[..., Tensor]] = {
    "not": lambda a: 1 - a,
    "and": torch.mul,
    "or": _either,
    "xor": lambda a, b: _either(a, b) - a * b,
}
LOGIC: dict[str, Callable[..., Tensor]] = {
    **{
        kind + name: rule
        for name, rule in _BOOLEAN.items()
        for kind in ("", "logical_", "bitwise_")
    },
    "invert": _BOOLEAN["not"],
    "where": _mixed,
    "masked_fill": lambda z, mask, value: _mixed(mask, value, z),
}
"""What operations on truth values become when those are shares between 0 and 1."""

"""Smooth versions of functions that jump, from which the rules build their surrogates.

Each follows the real result smoothly, over a width that it asks its `Site` for. Only its derivative
is used, unless the search asks for a relaxed pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alma.gradients.sites import Site


def _width(site: Site, value: Tensor) -> Tensor:
    width = site.width(value)
    assert width is not None  # it is None only for a request that passes `blocked`
    return width


def _staircase(z: Tensor, width: Tensor, offset: Tensor | float = 0.0) -> Tensor:
    """Soft rounding (Agustsson and Theis, 2020): the identity when wide, `round` when narrow."""
    sharpness = 0.5 / width.clamp(max=10)
    z = z + offset
    edge = z.detach().floor() + 0.5
    return edge + torch.tanh((z - edge) * sharpness) / (2 * torch.tanh(sharpness / 2))


def staircase_towards_zero(z: Tensor, width: Tensor) -> Tensor:
    side = z.detach().sign()
    return side * (side * _staircase(z, width, -0.5 * side)).clamp(min=0)


def rounded(site: Site, z: Tensor, decimals: int = 0) -> Tensor:
    scaled = z * 10.0**decimals
    return _staircase(scaled, _width(site, scaled)) / 10.0**decimals


def floored(site: Site, z: Tensor) -> Tensor:
    return _staircase(z, _width(site, z), -0.5)


def ceiled(site: Site, z: Tensor) -> Tensor:
    return _staircase(z, _width(site, z), 0.5)


def truncated(site: Site, z: Tensor) -> Tensor:
    return staircase_towards_zero(z, _width(site, z))


def above(site: Site, a: Any, b: Any = 0) -> Tensor:
    gap = a - b
    return torch.sigmoid(gap / _width(site, gap))


def below(site: Site, a: Any, b: Any = 0) -> Tensor:
    return above(site, b, a)


def signed(site: Site, z: Tensor) -> Tensor:
    return 2 * above(site, z) - 1


def level_with(site: Site, a: Tensor, b: Tensor) -> Tensor:
    """A smooth `a == b`, as for a mask of the values that equal their window's maximum."""
    gap = a - b
    return 2 * torch.sigmoid(-gap.abs() / _width(site, gap))


def averaged_wave(site: Site, wave: Callable[[Tensor], Tensor], phase: Tensor) -> Tensor | None:
    """Average a sine over logistic shifts, if noise alone turns its phase by over a radian."""
    width = site.width(phase, blocked=lambda movement: movement > 1)
    if width is None:
        return None
    spread = (torch.pi * width).clamp(max=30)
    return wave(phase) * spread / torch.sinh(spread)


def bucketed(site: Site, z: Tensor, edges: Tensor, **_: Any) -> Tensor | None:
    """Count the edges below each value, with a sigmoid at each edge."""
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


def as_share(mask: Tensor) -> Tensor:
    """Return a mask, exact or smooth, as numbers between 0 and 1."""
    if mask.is_floating_point():
        return mask
    return mask.float()


def mixed(mask: Tensor, yes: Any, no: Any) -> Tensor:
    """A `where` whose mask may lie between 0 and 1."""
    share = as_share(mask)
    # A side that is not taken may hold infinity or NaN, which a mask hides and a product spreads.
    yes = torch.as_tensor(yes).to(share).nan_to_num(0, 0, 0)
    no = torch.as_tensor(no).to(share).nan_to_num(0, 0, 0)
    return no.lerp(yes, share)

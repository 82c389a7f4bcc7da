"""Resizing, one axis at a time. PyTorch's own interpolation places its samples otherwise."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.deployed.onnx.tensors import Unsupported, require_room

_TIE = 1e-6
"""How near to a half ONNX Runtime still takes for one."""
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: float
    start: float
    end: float


@dataclass(frozen=True)
class _Sampling:
    """The attributes that say how one axis is sampled."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0


def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
    **attributes: Any,
) -> Tensor:
    if opset < 11:  # whose second input is the scales
        return upsample(x, roi or [], **attributes)
    axes = axes or list(range(x.ndim))
    old = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / side for new, side in zip(sizes, old, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            common = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](scales)
            scales = [common] * len(axes)
            sizes = [math.floor(common * side + 0.5) for side in old]
    assert scales
    sizes = sizes or [_scaled(side, scale) for side, scale in zip(old, scales, strict=True)]
    require_room(sizes)
    sampling = _Sampling(**attributes)
    if not roi or sampling.coordinate_transformation_mode != "tf_crop_and_resize":
        roi = [0.0] * len(axes) + [1.0] * len(axes)
    for i, axis in enumerate(axes):
        change = _Axis(old[i], sizes[i], scales[i], roi[i], roi[i + len(axes)])
        if change != _Axis(old[i], old[i], 1, 0, 1):
            x = _resampled(x, axis % x.ndim, change, sampling)
    return x


def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    for axis, scale in enumerate(scales):
        if scale != 1:
            sampling = _Sampling(mode, "asymmetric", "floor" if scale > 1 else "ceil")
            change = _Axis(x.shape[axis], _scaled(x.shape[axis], scale), scale, 0, 1)
            require_room([*x.shape[:axis], change.new, *x.shape[axis + 1 :]])
            x = _resampled(x, axis, change, sampling)
    return x


def _scaled(side: int, scale: float) -> int:
    return int(np.float32(side) * np.float32(scale))


def _resampled(x: Tensor, axis: int, change: _Axis, sampling: _Sampling) -> Tensor:
    indices, weights = _taps(change, sampling)
    along = (-1, *[1] * (x.ndim - 1 - axis))
    parts = [x.index_select(axis, torch.tensor(row, device=x.device)) for row in indices]
    output = parts[0]
    if weights is not None:
        shares = torch.tensor(weights, dtype=x.dtype, device=x.device)
        output = output * shares[0].reshape(along)
        for number in range(1, len(parts)):
            output = output + parts[number] * shares[number].reshape(along)
    if sampling.coordinate_transformation_mode != "tf_crop_and_resize":
        return output
    places = _places(change, "tf_crop_and_resize")
    outside = torch.tensor((places < 0) | (places > change.old - 1), device=x.device)
    return output.masked_fill(outside.reshape(along), sampling.extrapolation_value)


@lru_cache(maxsize=256)
def _taps(change: _Axis, sampling: _Sampling) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the old places that each new one reads, and their weights, as (taps, new places)."""
    places = _places(change, sampling.coordinate_transformation_mode)
    if sampling.mode == "nearest":
        nearest = _ROUNDINGS[sampling.nearest_mode](places.astype(np.float64))
        return nearest.clip(0, change.old - 1).astype(np.int64)[None], None
    squeeze = min(change.scale, 1) if sampling.antialias else 1
    radius = math.ceil((2 if sampling.mode == "cubic" else 1) / squeeze)
    indices = np.floor(places) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(indices - places) * squeeze
    if sampling.mode == "cubic":
        weights = _cubic(distances, sampling.cubic_coeff_a)
    else:
        weights = np.maximum(1 - distances, 0)
    if sampling.exclude_outside:
        weights = weights * ((indices >= 0) & (indices < change.old))
    return indices.clip(0, change.old - 1).astype(np.int64), weights / weights.sum(0)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [near, far])


def _places(change: _Axis, mode: str) -> np.ndarray:
    """Return where each new sample lies among the old. Ties fall as float32 has them."""
    steps = np.arange(change.new, dtype=np.float32)
    scale = np.float32(change.scale)
    centred = (steps + 0.5) / scale - 0.5
    match mode:
        case "asymmetric":
            return steps / scale
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * (change.new > 1)
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "half_pixel_symmetric":
            old, new = np.float32(change.old), np.float32(change.new)
            offset = old / 2 * (1 - new / (scale * old))
            return (offset + (steps.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
        case "align_corners":
            return steps * (change.old - 1) / max(change.new - 1, 1)
        case "tf_crop_and_resize":
            shares = steps / (change.new - 1) if change.new > 1 else steps + 0.5
            return (change.start + shares * (change.end - change.start)) * (change.old - 1)
    raise Unsupported(f"coordinates in the mode {mode}")


OPERATORS: dict[str, Callable[..., Any]] = {"Resize": resize, "Upsample": upsample}

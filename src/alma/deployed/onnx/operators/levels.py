"""Quantising and dequantising.

A quantised activation is held as floats that are whole numbers. So only `torch.round` stands
between it and a gradient, and that has a repair.
"""

import torch
from torch import Tensor

from alma.deployed.onnx.tensors import Unsupported, torch_type

_BYTE = 255


def _spread(setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shape a scale or a zero point, which is for all of `x`, each slice of it, or each block."""
    if block_size:
        return setting.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if setting.numel() == 1:
        return setting.reshape(())
    if setting.ndim == 1:
        return setting.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return setting


def centred(x: Tensor, zero: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    x = x.to(torch.float32)
    if zero is None:
        return x
    return x - _spread(zero.to(torch.float32), x, axis, block_size)


def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    return centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)


def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    levels = torch.round(x / _spread(scale, x, axis, block_size))
    kind = torch_type(output_dtype) if output_dtype else torch.uint8
    if zero is not None:
        levels = levels + _spread(zero.to(torch.float32), x, axis, block_size)
        if not zero.is_floating_point():  # as one is that `quantise_dynamically` made
            kind = zero.dtype
    if kind.is_floating_point:
        raise Unsupported("quantisation to floats")
    return levels.clamp(torch.iinfo(kind).min, torch.iinfo(kind).max)


def quantise_dynamically(x: Tensor, *, batch_axis: int | None = None) -> tuple[Tensor, ...]:
    """Return bytes that span the range of `x`, their scale and their zero point.

    `batch_axis` is no attribute of ONNX. It gives each input of a batch a scale of its own.
    """
    axes = [axis for axis in range(x.ndim) if axis != batch_axis]
    keep = batch_axis is not None
    low = x.amin(axes, keep).clamp(max=0)
    high = x.amax(axes, keep).clamp(min=0)
    scale = (high - low) / _BYTE
    scale = scale + (scale == 0)
    zero = torch.round(-low / scale).clamp(0, _BYTE)
    return (torch.round(x / scale) + zero).clamp(0, _BYTE), scale, zero


def as_dynamic_bytes(x: Tensor, batch_axis: int | None) -> Tensor:
    """Return what is left of `x` after dynamic quantisation."""
    levels, scale, zero = quantise_dynamically(x, batch_axis=batch_axis)
    return (levels - zero) * scale

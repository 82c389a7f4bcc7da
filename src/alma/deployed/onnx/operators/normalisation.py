"""Normalisation layers. `stash_type` asks for float32 inside, which the form always has."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from alma.deployed.onnx.tensors import Unsupported


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Tensor:
    if training_mode or not spatial:
        raise Unsupported("batch normalisation in training mode")
    # PyTorch's own function refuses statistics that are parameters.
    along = (-1, *[1] * (x.ndim - 2))
    gain = scale * torch.rsqrt(variance + epsilon)
    return (x - mean.reshape(along)) * gain.reshape(along) + bias.reshape(along)


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # opset 18 has one scale for each group
    scale = scale.repeat_interleave(repeats)
    bias = bias.repeat_interleave(repeats)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    output = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    if bias is not None:
        output = output + bias
    if outputs == 1:
        return (output,)
    variance, mean = torch.var_mean(x, _axes_from(x, axis), correction=0, keepdim=True)
    return output, mean, torch.rsqrt(variance + epsilon)


def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = x + skip
    if bias is not None:
        total = total + bias
    return *layer_norm(total, scale, shift, epsilon=epsilon, outputs=3), total


def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return x * torch.rsqrt(x.square().mean(_axes_from(x, axis), keepdim=True) + epsilon) * scale


def _axes_from(x: Tensor, axis: int) -> list[int]:
    return list(range(axis % x.ndim, x.ndim))


def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return functional.normalize(x, p, axis, eps=torch.finfo(x.dtype).tiny)


def mean_variance_norm(
    x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> Tensor:
    deviation, mean = torch.std_mean(x, axes or [0, 2, 3], correction=0, keepdim=True)
    return (x - mean) / (deviation + epsilon)


def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = functional.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return x / (bias + alpha * means) ** beta


def scaler(x: Tensor, *, offset: list[float], scale: list[float]) -> Tensor:
    """A scaler of scikit-learn."""
    x = x.float()
    return (x - x.new_tensor(offset)) * x.new_tensor(scale)


OPERATORS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": batch_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
    "LRN": local_response_norm,
    "LayerNormalization": layer_norm,
    "LpNormalization": lp_norm,
    "MeanVarianceNormalization": mean_variance_norm,
    "RMSNormalization": rms_norm,
    "SimplifiedLayerNormalization": rms_norm,
    "ai.onnx.ml.Scaler": scaler,
    "com.microsoft.SkipLayerNormalization": skip_layer_norm,
}

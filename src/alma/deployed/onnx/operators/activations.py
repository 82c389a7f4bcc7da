"""Activation functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from alma.deployed.onnx.operators.arithmetic import unary


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    if opset < 7 and slope.ndim == 1:
        return functional.prelu(x, slope)
    return torch.where(x > 0, x, x * slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


def selu(x: Tensor, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * functional.elu(x, alpha)


def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.threshold(x, alpha, 0.0)


def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() > lambd, x - bias * x.sign(), 0.0)


def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * torch.sigmoid(alpha * x)


def quick_gelu(x: Tensor, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha)


def gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    if bias is not None:
        x = x + bias
    return functional.gelu(x, approximate=approximate)


def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None, **old: float) -> Tensor:
    """Before opset 11, the limits are the attributes `min` and `max`."""
    if old:
        return x.clamp(old.get("min"), old.get("max"))
    if low is None and high is None:
        return x
    return x.clamp(low, high)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Earlier opsets take this axis and all after it as one.
        first = 1 if axis is None else axis
        rows = x.reshape(math.prod(x.shape[:first]), -1)
        return function(rows, 1).reshape(x.shape)

    return operator


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return functional.one_hot(x.argmax(axis), x.shape[axis]).movedim(-1, axis).to(x.dtype)


softmax = _along_axis(torch.softmax)

OPERATORS: dict[str, Callable[..., Any]] = {
    "Celu": celu,
    "Clip": clip,
    "Elu": elu,
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": unary(functional.hardswish),
    "Hardmax": _along_axis(_hardmax),
    "LeakyRelu": leaky_relu,
    "LogSoftmax": _along_axis(torch.log_softmax),
    "Mish": unary(functional.mish),
    "PRelu": prelu,
    "Relu": unary(torch.relu),
    "Selu": selu,
    "Shrink": shrink,
    "Sigmoid": unary(torch.sigmoid),
    "Softmax": softmax,
    "Softplus": unary(functional.softplus),
    "Softsign": unary(functional.softsign),
    "Swish": swish,
    "Tanh": unary(torch.tanh),
    "ThresholdedRelu": thresholded_relu,
    "com.microsoft.BiasGelu": gelu,
    "com.microsoft.FastGelu": partial(gelu, approximate="tanh"),
    "com.microsoft.Gelu": gelu,
    "com.microsoft.QuickGelu": quick_gelu,
}

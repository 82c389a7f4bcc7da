"""Operators on quantised values. Most dequantise, compute in floats, and quantise again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alma.deployed.onnx.operators import activations, pooling
from alma.deployed.onnx.operators.convolution import conv
from alma.deployed.onnx.operators.levels import (
    as_dynamic_bytes,
    centred,
    dequantise,
    quantise,
    quantise_dynamically,
)
from alma.deployed.onnx.operators.products import gemm


def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return conv(centred(x, x_zero), centred(weight, weight_zero, 0), **attributes)


def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = matmul_integer(a, b, a_zero, b_zero) * (a_scale * b_scale)
    if bias is None:
        return product
    return product + bias


def dynamic_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    batch_axis: int | None = None,
) -> Tensor:
    return gemm(as_dynamic_bytes(a, batch_axis), dequantise(b, b_scale, b_zero, axis=-1), bias)


def linear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    return quantise(matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero), scale, zero)


def linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    if bias is not None:
        bias = bias.to(torch.float32)
    sums = conv(centred(x, x_zero), centred(weight, weight_zero, 0), bias, **attributes)
    return quantise(dequantise(sums, x_scale * weight_scale), scale, zero)


def linear_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    b = centred(b, b_zero, 0 if trans_b else 1)
    sums = gemm(centred(a, a_zero), b, bias, trans_a=trans_a, trans_b=trans_b)
    output = sums * (alpha * a_scale * b_scale)
    if scale is None:
        return output
    return quantise(output, scale, zero)


def _of_one(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        values = dequantise(x, x_scale, x_zero)
        if channels_last:
            values = function(values.movedim(-1, 1), **attributes).movedim(1, -1)
        else:
            values = function(values, **attributes)
        return quantise(values, scale, zero)

    return operator


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def operator(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        values = function(dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero))
        return quantise(values, scale, zero)

    return operator


def linear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [dequantise(*triples[first : first + 3]) for first in range(0, len(triples), 3)]
    return quantise(torch.cat(parts, axis), scale, zero)


def linear_where(condition: Tensor, *others: Tensor) -> Tensor:
    return _of_two(lambda a, b: torch.where(condition, a, b))(*others)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantise,
    "DynamicQuantizeLinear": quantise_dynamically,
    "MatMulInteger": matmul_integer,
    "QLinearConv": linear_conv,
    "QLinearMatMul": linear_matmul,
    "QuantizeLinear": quantise,
    "com.microsoft.DequantizeLinear": dequantise,
    "com.microsoft.DynamicQuantizeMatMul": dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat": matmul_to_float,
    "com.microsoft.QGemm": linear_gemm,
    "com.microsoft.QLinearAdd": _of_two(torch.add),
    "com.microsoft.QLinearAveragePool": _of_one(pooling.average_pool),
    "com.microsoft.QLinearConcat": linear_concat,
    "com.microsoft.QLinearGlobalAveragePool": _of_one(pooling.global_average_pool),
    "com.microsoft.QLinearLeakyRelu": _of_one(activations.leaky_relu),
    "com.microsoft.QLinearMul": _of_two(torch.mul),
    "com.microsoft.QLinearSigmoid": _of_one(torch.sigmoid),
    "com.microsoft.QLinearSoftmax": _of_one(activations.softmax),
    "com.microsoft.QLinearWhere": linear_where,
    "com.microsoft.QuantizeLinear": quantise,
}

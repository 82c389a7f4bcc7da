"""Products of matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    broadcast: int = 1,
) -> Tensor:
    product = scaled_matmul(a, b, alpha=alpha, trans_a=trans_a, trans_b=trans_b)
    if c is None:
        return product
    if beta != 1:
        c = beta * c
    return product + c


def scaled_matmul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, trans_a: int = 0, trans_b: int = 0
) -> Tensor:
    if trans_a:
        a = a.transpose(-1, -2)
    if trans_b:
        b = b.transpose(-1, -2)
    product = torch.matmul(a, b)
    if alpha != 1:
        return alpha * product
    return product


def einsum(*parts: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *parts)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Einsum": einsum,
    "Gemm": gemm,
    "MatMul": matmul,
    "com.microsoft.FusedMatMul": scaled_matmul,
}

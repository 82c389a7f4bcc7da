"""Operators that make a tensor from attributes or shapes, and read no values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alma.deployed.onnx.tensors import Unsupported, require_room, torch_type

READ_SHAPES = ("Shape", "Size")


def constant(**attributes: Any) -> Tensor:
    [(kind, value)] = attributes.items()
    if isinstance(value, Tensor):
        return value
    if kind.startswith("value_float"):
        return torch.tensor(value, dtype=torch.float32)
    if kind.startswith("value_int"):
        return torch.tensor(value, dtype=torch.int64)
    raise Unsupported("values of type string")


def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


def constant_of_shape(shape: list[int], *, value: Tensor | None = None) -> Tensor:
    require_room(shape)
    if value is None:
        return torch.zeros(shape, dtype=torch.float32)
    return torch.full(shape, value.item(), dtype=value.dtype)


def number_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    count = max(0, math.ceil((limit.item() - start.item()) / delta.item()))
    require_room([count])
    return start + delta * torch.arange(count, dtype=start.dtype, device=start.device)


def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    kind = x.dtype if dtype is None else torch_type(dtype)
    return torch.ones(x.shape, dtype=kind, device=x.device).triu(k).tril(k)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "EyeLike": eye_like,
    "Range": number_range,
    "Shape": shape_of,
    "Size": size_of,
}

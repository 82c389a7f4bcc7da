"""Random draws. They come from PyTorch's generator, so that alma can repeat them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alma.deployed.onnx.tensors import require_room, torch_type


def _empty(like: Tensor | None, shape: list[int] | None, dtype: int | None) -> Tensor:
    if like is None:
        require_room(shape or [])
        like = torch.empty(shape or [], dtype=torch.float32)
    return torch.empty_like(like, dtype=torch_type(dtype) if dtype else None)


def normal(
    like: Tensor | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0,
) -> Tensor:
    return mean + scale * torch.randn_like(_empty(like, shape, dtype))


def uniform(
    like: Tensor | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0,
) -> Tensor:
    return low + (high - low) * torch.rand_like(_empty(like, shape, dtype))


OPERATORS: dict[str, Callable[..., Any]] = {
    "RandomNormal": normal,
    "RandomNormalLike": normal,
    "RandomUniform": uniform,
    "RandomUniformLike": uniform,
}

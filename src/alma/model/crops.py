"""Examine a model on a small part of each picture, where it treats that just like the whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SIDES = (16, 32, 64, 128)
"""Models halve a picture up to seven times, and so may refuse the smaller ones."""


class Operations(TorchFunctionMode):
    """Lists the names of the calls that give a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.names.append(getattr(func, "__name__", ""))
        return result


def crop_sides(shape: Sequence[int]) -> list[int]:
    """Return the sides worth trying for a batch: about a quarter of its own, and up to half."""
    shorter = min(shape[2:]) if len(shape) == 4 else 0
    least = min(shorter // 4, 64)
    return [side for side in _SIDES if least <= side <= shorter // 2]


def centre(pictures: Tensor, side: int | None) -> Tensor:
    """Cut a square out of each picture. With no `side`, return them whole."""
    if side is None:
        return pictures
    top, left = (max(size - side, 0) // 2 for size in pictures.shape[2:])
    return pictures[..., top : top + side, left : left + side].contiguous()


def tiles(pictures: Tensor, side: int) -> Tensor:
    """Cut each picture into squares that cover it. The last of a row or column may overlap."""
    tops, lefts = (
        sorted({*range(0, size - side, side), max(size - side, 0)}) for size in pictures.shape[2:]
    )
    parts = [pictures[..., top : top + side, left : left + side] for top in tops for left in lefts]
    return torch.stack(parts, 1).flatten(0, 1)

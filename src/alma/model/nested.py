"""Tensors inside the tuples, lists and dictionaries that calls take and return."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(member)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild arguments or results with `change` applied to every tensor in them."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, member) for key, member in value.items()}
    if isinstance(value, tuple | list) and next(tensors_in(value), None) is not None:
        members = [map_tensors(change, member) for member in value]
        return getattr(type(value), "_make", type(value))(members)
    return value

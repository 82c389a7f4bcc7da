"""Tensors inside the tuples, lists and dictionaries that calls take and return."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

_CONTAINERS = (tuple, list, dict)
_PLAIN = frozenset({int, float, bool, str, type(None)})
"""Most arguments are of these types, and a repair looks through those of every operation."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    members = value if isinstance(value, _CONTAINERS) else (value,)
    for member in members.values() if isinstance(members, dict) else members:
        if type(member) in _PLAIN:
            continue
        if isinstance(member, Tensor):
            yield member
        elif isinstance(member, _CONTAINERS) and member:
            yield from tensors_in(member)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Rebuild arguments or results with `change` applied to every tensor in them."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, member) for key, member in value.items()}
    if isinstance(value, _CONTAINERS) and next(tensors_in(value), None) is not None:
        members = [map_tensors(change, member) for member in value]
        return getattr(type(value), "_make", type(value))(members)
    return value

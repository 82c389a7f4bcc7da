"""Keep facts beside tensors for the length of one pass, such as a differentiable twin."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class Notes(Generic[T]):
    """A dictionary keyed by a tensor's identity, which leaves the tensor itself untouched."""

    def __init__(self) -> None:
        # The tensor is kept too, so that its id cannot be reused.
        self._notes: dict[int, tuple[Any, T]] = {}

    def get(self, tensor: Any) -> T | None:
        entry = self._notes.get(id(tensor))
        return None if entry is None else entry[1]

    def put(self, tensor: Tensor, note: T) -> None:
        self._notes[id(tensor)] = tensor, note

    def drop(self, tensor: Tensor) -> None:
        self._notes.pop(id(tensor), None)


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

"""Keep facts beside tensors for the length of one pass."""

from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class TensorNotes(Generic[T]):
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

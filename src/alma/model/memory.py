"""Differentiate a pass whose activations do not fit in memory. The gradient stays the same.

Activations are either recomputed or moved off the device. Both work on the tensors that autograd
saves, and so need to know nothing about the model. PyTorch's checkpointing would run a layer again
by itself, without its seeded noise and its surrogate gradients.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import accumulate
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from alma.errors import AlmaError

T = TypeVar("T")

_SMALL = 2**16
"""A tensor of fewer bytes is not worth setting aside."""
_parts = ContextVar("parts", default=1)


def parts() -> int:
    """Return in how many parts a pass's activations are to be held, one at a time."""
    return _parts.get()


@contextmanager
def in_parts(count: int) -> Iterator[None]:
    """Save memory, if `count` is above 1.

    A `recomputed` pass then holds one of `count` parts of its activations. Any other pass may not
    be repeatable, so its activations wait in a temporary file, or leave a GPU for the host.
    """
    if count == 1:
        yield
        return
    token = _parts.set(count)
    try:
        with TemporaryFile() as file, _saving(_Shelf(file).put):
            yield
    finally:
        _parts.reset(token)


def recomputed(forward: Callable[[], T]) -> T:
    """Run `forward`. If memory is short, its backward pass runs it again for each part."""
    if parts() == 1:
        return forward()
    with _saving(_Replay(forward, parts()).note):
        return forward()


class _Saved:
    """What autograd holds in place of a tensor. It dies when the backward pass is done with it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.fetch: Callable[[_Saved], Tensor] | None = None
        # This alias sees changes made in place, and keeps no values alive.
        self._alias, self._version = tensor.detach(), tensor._version

    def release(self, fetch: "Callable[[_Saved], Tensor]") -> None:
        self.tensor, self.fetch, self._alias.data = None, fetch, self._alias.new_empty(0)

    def get(self) -> Tensor:
        if self._alias._version != self._version:  # as PyTorch checks where there are no hooks
            raise RuntimeError("A tensor that the gradient needs was modified in place.")
        if self.tensor is not None:
            return self.tensor
        assert self.fetch is not None
        return self.fetch(self)


def _saving(set_aside: Callable[[_Saved, Tensor], None]) -> saved_tensors_hooks:
    def pack(tensor: Tensor) -> _Saved:
        with torch._C.DisableTorchFunction():  # or a repair would take this for the model's doing
            saved = _Saved(tensor)
            weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
            dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_conj())
            if dense and not weight and tensor.nbytes >= _SMALL:
                set_aside(saved, tensor.detach())
            return saved

    return saved_tensors_hooks(pack, _Saved.get)


class _Shelf:
    """Holds tensors outside their device's memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self._waiting, self._end = weakref.WeakSet[_Saved](), 0

    def put(self, saved: _Saved, tensor: Tensor) -> None:
        # The whole storage, since other strides could mean another kernel and other rounding.
        raw = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        read = self._written(raw) if raw.is_cpu else raw.cpu().detach
        device, dtype = tensor.device, tensor.dtype
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        saved.release(lambda _: read().to(device).view(dtype).as_strided(*view))
        self._waiting.add(saved)

    def _written(self, raw: Tensor) -> Callable[[], Tensor]:
        start, size = self._end if self._waiting else 0, len(raw)
        self._file.seek(start)
        self._end = start + self._file.write(raw.numpy())

        def read() -> Tensor:
            values = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._file.seek(start)
            self._file.readinto(values.numpy())
            return values

        return read


class _PartDone(BaseException):
    """Ends a repeated pass. Not an Exception, so that the model cannot swallow it."""


class _Replay:
    """Drops what a pass saves, and gets it back by running the pass as far as it is needed."""

    def __init__(self, forward: Callable[[], object], count: int) -> None:
        self._forward, self._count = forward, count
        self._saved: list[weakref.ref[_Saved]] = []
        self._sizes: list[int] = []

    def note(self, saved: _Saved, tensor: Tensor) -> None:
        number = len(self._saved)
        self._saved.append(weakref.ref(saved))
        self._sizes.append(tensor.nbytes)
        saved.release(lambda wanted: self._restored(wanted, number))

    def _restored(self, wanted: _Saved, last: int) -> Tensor:
        """Restore a part that ends at `last`, since a backward pass asks in reverse order."""
        most, seen = sum(self._sizes) / self._count, 0
        first = last - sum(size <= most for size in accumulate(self._sizes[:last][::-1]))

        def keep(again: _Saved, tensor: Tensor) -> None:
            nonlocal seen
            if tensor.nbytes != self._sizes[seen]:
                raise _PartDone
            if seen >= first and (saved := self._saved[seen]()) is not None:
                saved.tensor = tensor
            seen += 1
            if seen > last:
                raise _PartDone
            again.release(_unrepeatable)

        with suppress(_PartDone), torch.enable_grad(), _saving(keep):
            self._forward()
        return _unrepeatable(wanted) if wanted.tensor is None else wanted.tensor


def _unrepeatable(saved: _Saved) -> Tensor:
    raise AlmaError(
        "One input does not fit in memory, and this model's pass cannot be repeated in parts. "
        "Use smaller inputs (--size), or another device (--device)."
    )

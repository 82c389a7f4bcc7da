"""A log of one pass, by which an exported pass is compared with a real one."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from alma.model.nested import map_tensors, tensors_in
from alma.proofs.aliasing import memory_of


class Calls(TorchFunctionMode):
    """Note each call that gives a tensor, with the plain numbers that it was given.

    The calls in `passed_on` are made to return an argument, as they did in a real pass. Dropout in
    evaluation mode is one: an export would copy, and so lose a later write in place.
    """

    def __init__(self, passed_on: dict[int, tuple[str, int]] | None = None) -> None:
        super().__init__()
        self.made: list[tuple[str, ...]] = []
        self.failed: list[str] = []
        self.read: set[int] = set()
        self.passed_on = dict(passed_on or {})
        """For a call that returns one of its tensors untouched: its name, and which tensor."""
        self.writes: list[set[int]] = []
        """For each write in place: the earlier calls whose results it reaches."""
        self._results: list[list[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = "." + getattr(func.__self__, "__name__", "")
        map_aggregate((args, kwargs), lambda given: self.read.add(id(given)))
        given = list(tensors_in((args, kwargs)))
        versions = [_version_of(tensor) for tensor in given]
        passes_on, place = self.passed_on.get(len(self.made), ("", 0))
        if passes_on and passes_on == name:
            # It runs on copies, or the graph would take its result for the tensor itself.
            self._called(name, func, *map_tensors(Tensor.clone, (args, kwargs)))
            returned = given[place]
        else:
            returned = self._called(name, func, args, kwargs)
        written = [t for t, old in zip(given, versions, strict=True) if _version_of(t) != old]
        if written:
            self.writes.append(self._reached_by(written))
        for number, tensor in enumerate(given):
            if tensor is returned and not written:
                self.passed_on[len(self.made)] = name, number
        results = list(tensors_in(returned))
        if results or name == ".data":
            numbers = (a for a in (*args, *kwargs.values()) if isinstance(a, int | float))
            self.made.append((name, *map(repr, numbers)))
            self._results.append(results)
        return returned

    def _reached_by(self, written: list[Tensor]) -> set[int]:
        memory = memory_of(written)
        return {call for call, results in enumerate(self._results) if memory & memory_of(results)}

    def _called(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        # A tensor that is made in inference mode keeps no count of its writes.
        inferring = torch.is_inference_mode_enabled()
        try:
            with torch.inference_mode(False) if inferring else nullcontext():
                return func(*args, **kwargs)
        except Exception:
            self.failed.append(name.strip("_"))
            raise


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version

"""Run a graph's nodes in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alma.deployed.onnx.node import Node, as_tuple

_REMEMBERED_SHAPES = 8


class Kind(Enum):
    LAYER = auto()
    DRAW = auto()
    """It makes random numbers."""
    SHAPE = auto()
    """It reads a tensor's shape, and not its values."""
    SHAPE_ARITHMETIC = auto()


@dataclass(frozen=True)
class Step:
    node: Node
    kind: Kind
    name: str
    operator: str
    described: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def follows_from_shapes(self) -> bool:
        return self.kind in (Kind.SHAPE, Kind.SHAPE_ARITHMETIC)


Watcher = Callable[[Step, dict[str, Any]], None]
"""Sees all values after each step, and may replace the step's own."""


class Program:
    """Shape arithmetic is done once for each shape of input, and is kept as NumPy arrays.

    So a gradient's repair never mistakes it for the model's work, and an export sees plain numbers.
    """

    def __init__(
        self, steps: Sequence[Step], outputs: Sequence[str], constants: Mapping[str, np.ndarray]
    ) -> None:
        self.steps = steps
        self.outputs = outputs
        self._constants = constants
        self._last_use = {name: step.name for step in steps for name in step.inputs}
        self._remembered: dict[Any, dict[Any, list[np.ndarray]]] = {}

    def layers(self) -> list[Step]:
        return [step for step in self.steps if not step.follows_from_shapes]

    def run(
        self, feeds: Mapping[str, Tensor], hooks: bool = True, watcher: Watcher | None = None
    ) -> list[Tensor]:
        """A draw that is among the `feeds` is not made again."""
        values: dict[str, Any] = {**self._constants, **feeds}
        device = next((tensor.device for tensor in feeds.values()), None)
        remembered = self._remembered_for(feeds)
        shapes: list[tuple[int, ...]] = []
        for step in self.steps:
            inputs = [values[name] for name in step.inputs]
            results: Sequence[Any]
            if step.kind is Kind.SHAPE:
                shapes.append(tuple(inputs[0].shape))
            with _naming(step):
                if step.follows_from_shapes:
                    key = (step.name, *shapes)
                    if key not in remembered:
                        remembered[key] = _as_arrays(step.node, inputs)
                    results = remembered[key]
                elif step.outputs[0] in feeds:
                    results = [feeds[step.outputs[0]]]
                else:
                    call = step.node if hooks else step.node.forward
                    results = as_tuple(call(*inputs, device=device))
            values.update(zip(step.outputs, results, strict=True))
            if watcher:
                watcher(step, values)
            for name in step.inputs:
                if self._last_use[name] == step.name and name not in self.outputs:
                    values.pop(name, None)
        return [_as_tensor(values[name], device) for name in self.outputs]

    def _remembered_for(self, feeds: Mapping[str, Tensor]) -> dict[Any, list[np.ndarray]]:
        key = tuple(tuple(tensor.shape) for tensor in feeds.values())
        self._remembered[key] = self._remembered.pop(key, {})
        if len(self._remembered) > _REMEMBERED_SHAPES:
            del self._remembered[next(iter(self._remembered))]
        return self._remembered[key]


class Body(nn.Module):
    """A branch, or the body of a loop. Its nodes may run any number of times, and have no taps."""

    def __init__(self, program: Program, own: Sequence[str], outside: Sequence[str]) -> None:
        super().__init__()
        self.program = program
        self.own_inputs = len(own)
        self.names = [*own, *outside]
        self.nodes = nn.ModuleList(step.node for step in program.layers())

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.program.run(dict(zip(self.names, inputs, strict=True)), hooks=False)


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(step.described)
        raise


def _as_arrays(node: Node, inputs: Sequence[Any]) -> list[np.ndarray]:
    with torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return [result.detach().cpu().numpy() for result in as_tuple(node.forward(*inputs))]


def _as_tensor(value: Tensor | np.ndarray, device: torch.device | None) -> Tensor:
    if isinstance(value, np.ndarray):
        return torch.tensor(value, device=device)
    return value

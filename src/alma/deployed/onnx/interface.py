"""How a graph is called: its one input, its outputs, and the batches that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import GraphProto, TensorProto, ValueInfoProto
from torch import Tensor

from alma.deployed.onnx.batches import filled_up
from alma.deployed.onnx.ports import Port, input_port, output_port
from alma.deployed.onnx.protos import all_nodes, stored_names
from alma.errors import AlmaError
from alma.text import listed


@dataclass(frozen=True)
class Interface:
    input: Port
    outputs: tuple[Port, ...]
    batch: int | None
    """How many inputs the runtime is given at a time, if not all."""
    scales_by_batch: bool
    """Whether it quantises by the range of each batch, so that inputs affect one another."""

    @property
    def has_batch_axis(self) -> bool:
        return self.input.sides is None or len(self.input.sides) != 1

    @property
    def shape(self) -> list[int | None]:
        """That of one input, with None for a side that may vary."""
        sides = (self.input.sides or ())[self.has_batch_axis :]
        return [side if isinstance(side, int) else None for side in sides]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    def fed(self, inputs: Tensor) -> tuple[Tensor, int]:
        """Return what the graph is given for `inputs`, and how many of its batches that makes."""
        self._require_shape(inputs)
        given = self.input.fed(inputs)
        if self.batch is None:
            return given, 1
        if not self.has_batch_axis:
            return given.flatten(), len(inputs)
        given = filled_up(given, self.batch)
        return given, len(given) // self.batch

    def returned(self, outputs: Sequence[Tensor], inputs: Tensor) -> Any:
        """Return real values with a row for each input: one tensor, or several by name."""
        count = len(inputs)
        filled = count + -count % (self.batch or 1)
        named = {}
        for port, output in zip(self.outputs, outputs, strict=True):
            output = port.read(output).to(inputs.device)
            if not self.has_batch_axis:
                output = output.reshape(count, -1)
            elif filled > count and output.shape[:1] == (filled,):
                output = output[:count]
            named[port.name] = output
        if len(named) == 1:
            return named[self.outputs[0].name]
        return named

    def _require_shape(self, inputs: Tensor) -> None:
        if not self.input.sides:
            return
        given = inputs.shape[1:]
        pairs = zip(self.shape, given, strict=False)
        if len(given) != len(self.shape) or any(side not in (None, own) for side, own in pairs):
            shape = ", ".join(str(side or "any") for side in self.shape)
            raise ValueError(f"It takes inputs of shape ({shape})")


def interface_of(graph: GraphProto, path: Path) -> Interface:
    stored = stored_names(graph)
    inputs = [value for value in graph.input if value.name not in stored]
    remedy = "Give a function of one batch that calls ONNX Runtime: alma.Autoencoder(function)."
    if len(inputs) != 1:
        names = listed([value.name for value in inputs])
        raise AlmaError(
            f"{path} takes {len(inputs)} inputs ({names}), and alma changes one. {remedy}"
        )
    outputs = [value for value in graph.output if _is_a_tensor(value)]
    if not outputs or not _is_a_tensor(inputs[0]):
        raise AlmaError(f"{path} does not take and return tensors of numbers. {remedy}")
    port = input_port(graph, inputs[0])
    scales_by_batch = any(node.op_type.startswith("DynamicQuantize") for node in all_nodes(graph))
    return Interface(
        port,
        tuple(output_port(graph, value) for value in outputs),
        _batch_size(port.sides or (), scales_by_batch),
        scales_by_batch,
    )


def _is_a_tensor(value: ValueInfoProto) -> bool:
    kind = value.type.WhichOneof("value")
    return kind in (None, "tensor_type") and value.type.tensor_type.elem_type != TensorProto.STRING


def _batch_size(sides: tuple[int | str, ...], scales_by_batch: bool) -> int | None:
    if len(sides) == 1:
        return 1
    if not sides:
        return None
    if _may_be_time_first(sides):  # where cutting along the first axis would be wrong
        return None
    if isinstance(sides[0], int):
        return sides[0]
    return 1 if scales_by_batch else None


def _may_be_time_first(sides: tuple[int | str, ...]) -> bool:
    """Whether the axes may be (time, batch, columns), as recurrent layers take them by default."""
    if len(sides) != 3 or isinstance(sides[1], int):
        return False
    return sides[0] != 1 and "batch" not in str(sides[0]).lower()

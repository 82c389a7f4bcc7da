"""A graph's input and outputs, and the scales through which integers there are read."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from alma.deployed.onnx.tensors import torch_type

_MOVES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_KEEP_THE_SCALE = (*_MOVES, "DepthToSpace", "MaxPool", "Pad", "Resize", "Slice")
_OUTPUT_SCALE_AT = {
    "QuantizeLinear": 1,
    "QGemm": 7,
    "QLinearAdd": 6,
    "QLinearAveragePool": 3,
    "QLinearConcat": 0,
    "QLinearConv": 6,
    "QLinearGlobalAveragePool": 3,
    "QLinearLeakyRelu": 3,
    "QLinearMatMul": 6,
    "QLinearMul": 6,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
}
"""Which input of each operator is its output's scale. The zero point is the next."""


@dataclass(frozen=True)
class Port:
    name: str
    element: int
    """Its type, as ONNX numbers them."""
    sides: tuple[int | str, ...] | None
    """A side that may vary has its name. None if the file does not declare a shape."""
    scale: float | None = None
    zero: int = 0

    @property
    def array_type(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.element)

    @property
    def holds_integers(self) -> bool:
        return bool(np.issubdtype(self.array_type, np.integer))

    def fed(self, values: Tensor) -> Tensor:
        """Return what the graph is given for real `values`. Integers are held as floats."""
        if not self.holds_integers:
            return values.to(torch_type(self.element))
        limits = np.iinfo(self.array_type)
        levels = torch.round(values.float() / (self.scale or 1)) + self.zero
        return levels.clamp(float(limits.min), float(limits.max))

    def read(self, output: Tensor) -> Tensor:
        """Return the real values that `output` stands for. Wide integers are codes, and stay."""
        if self.scale is not None:
            return (output.float() - self.zero) * self.scale
        if self.holds_integers and self.array_type.itemsize <= 2:
            return output.float()
        return output


def input_port(graph: GraphProto, value: ValueInfoProto) -> Port:
    return _port(graph, value, _scales_read_with(graph, value.name))


def output_port(graph: GraphProto, value: ValueInfoProto) -> Port:
    return _port(graph, value, _scales_written_with(graph, value.name))


def _port(graph: GraphProto, value: ValueInfoProto, scales: Iterator[list[str]]) -> Port:
    declared = value.type.tensor_type
    sides = None
    if declared.HasField("shape"):
        sides = tuple(max(side.dim_value, 0) or side.dim_param for side in declared.shape.dim)
    port = Port(value.name, declared.elem_type or TensorProto.FLOAT, sides)
    for names in scales if port.holds_integers else ():
        numbers = [_number(graph, name) for name in names if name]
        if numbers and None not in numbers:
            scale, zero, *_ = *numbers, 0
            return Port(port.name, port.element, sides, scale, int(zero or 0))
    return port


def _scales_read_with(graph: GraphProto, name: str) -> Iterator[list[str]]:
    """Yield the names of a scale and a zero point, for each node that dequantises this value."""
    same = {name}
    for node in graph.node:
        for place, given in enumerate(node.input):
            if given in same and place == 0 and node.op_type in _KEEP_THE_SCALE:
                same.update(node.output)
            elif given in same and _dequantises(node):
                yield node.input[place + 1 : place + 3]


def _dequantises(node: NodeProto) -> bool:
    return node.op_type in {"DequantizeLinear", *_OUTPUT_SCALE_AT} - {"QuantizeLinear"}


def _scales_written_with(graph: GraphProto, name: str) -> Iterator[list[str]]:
    makers = {output: node for node in graph.node for output in node.output}
    while node := makers.pop(name, None):
        if node.op_type in _OUTPUT_SCALE_AT:
            place = _OUTPUT_SCALE_AT[node.op_type]
            yield node.input[place : place + 2]
        if node.op_type not in _KEEP_THE_SCALE or not node.input:
            return
        name = node.input[0]


def _number(graph: GraphProto, name: str) -> float | None:
    """Return the value of a constant, if it is one number for the whole tensor."""
    tensors = [tensor for tensor in graph.initializer if tensor.name == name]
    for node in graph.node:
        if node.op_type == "Constant" and name in node.output:
            tensors += [attribute.t for attribute in node.attribute if attribute.HasField("t")]
    if not tensors:
        return None
    values = np.unique(numpy_helper.to_array(tensors[0]))
    return float(values[0]) if len(values) == 1 else None

"""Turn a graph into a `Program`, with all that is constant worked out."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, helper
from torch import Tensor, nn

from alma.deployed.declared import MOST_BYTES
from alma.deployed.onnx.node import Node, as_tuple, node_class
from alma.deployed.onnx.operators import OPERATORS, noise, sources
from alma.deployed.onnx.ordering import needed_in_order
from alma.deployed.onnx.program import Body, Kind, Program, Step
from alma.deployed.onnx.protos import (
    all_nodes,
    described,
    operator_of,
    read_by_bodies,
    read_from_outside,
)
from alma.deployed.onnx.sizes import require_room_for_node
from alma.deployed.onnx.tensors import TooLarge, Unsupported, from_proto
from alma.errors import first_line, raise_if_out_of_memory

_MOST_FOLDED_BYTES = 4 * MOST_BYTES
"""A file's bytes may each become a float."""


def translate(graph: GraphProto, opset: int, reserved: Iterable[str] = ()) -> Program:
    """No step gets one of the `reserved` names."""
    if missing := read_from_outside(graph):
        raise Unsupported(f"no node that makes {min(missing)!r}")
    return _Translation(graph, opset, reserved).program()


class _Translation:
    def __init__(self, graph: GraphProto, opset: int, reserved: Iterable[str]) -> None:
        self._graph = graph
        self._opset = opset
        self._outputs = [output.name for output in graph.output]
        self._nodes, self._needed = needed_in_order(graph)
        self._names = set(reserved)
        self._constants: dict[str, Tensor] = {}
        self._from_shapes: set[str] = set()
        self._folded_bytes = 0
        self._steps: list[Step] = []

    def program(self) -> Program:
        stored: dict[str, Any] = {tensor.name: tensor for tensor in self._graph.initializer}
        stored |= {tensor.values.name: tensor for tensor in self._graph.sparse_initializer}
        for name in self._needed & stored.keys():
            self._constants[name] = _as_constant(from_proto(stored[name]))
        for proto in self._nodes:
            try:
                self._add(proto)
            except Unsupported as error:
                raise Unsupported(f"{described(proto)}, with {error}") from error
            except TooLarge:
                raise
            except Exception as error:
                raise_if_out_of_memory(error)
                cause = first_line(error)
                raise Unsupported(f"{described(proto)}, which fails ({cause})") from error
        fixed = self._constants.keys() & self._outputs
        arrays = {name: self._constants[name].detach().numpy() for name in fixed}
        return Program(self._steps, self._outputs, arrays)

    def _add(self, proto: NodeProto) -> None:
        operator = operator_of(proto)
        if operator not in OPERATORS:
            raise Unsupported("an operator that alma does not know")
        require_room_for_node(proto, self._constants, self._opset)
        outside = read_by_bodies(proto)
        names = [*proto.input, *outside]
        while names and not names[-1] and not outside:
            names.pop()
        given = [self._constants.get(name, name or None) for name in names]
        inputs = tuple(name for name in given if isinstance(name, str))
        outputs = tuple(name for name in proto.output if name in self._needed)
        attributes = {each.name: self._value(each, outside) for each in proto.attribute}
        kept = [name in self._needed for name in proto.output]
        node = node_class(proto.op_type)(OPERATORS[operator], given, attributes, kept, self._opset)
        kind = self._kind(proto, inputs)
        if kind in (Kind.SHAPE, Kind.SHAPE_ARITHMETIC):
            if not inputs:
                self._fold(node, outputs)
                return
            self._from_shapes.update(outputs)
        name = self._new_name(proto)
        self._steps.append(Step(node, kind, name, operator, described(proto), inputs, outputs))

    def _kind(self, proto: NodeProto, inputs: tuple[str, ...]) -> Kind:
        if proto.op_type in noise.OPERATORS:
            return Kind.DRAW
        if proto.op_type in sources.READ_SHAPES:
            return Kind.SHAPE
        if self._from_shapes.issuperset(inputs):
            return Kind.SHAPE_ARITHMETIC
        return Kind.LAYER

    @torch.no_grad()
    def _fold(self, node: Node, outputs: tuple[str, ...]) -> None:
        for name, value in zip(outputs, as_tuple(node.forward()), strict=True):
            self._folded_bytes += value.numel() * value.element_size()
            if self._folded_bytes > _MOST_FOLDED_BYTES:
                raise TooLarge(f"constants of more than {_MOST_FOLDED_BYTES / 2**30:.0f} GiB")
            self._constants[name] = _as_constant(value.detach().contiguous())

    def _value(self, attribute: AttributeProto, outside: list[str]) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):
            if any(inner.op_type in noise.OPERATORS for inner in all_nodes(value)):
                raise Unsupported("a random draw inside")
            own = [given.name for given in value.input]
            return Body(_Translation(value, self._opset, ()).program(), own, outside)
        if isinstance(value, TensorProto | SparseTensorProto):
            return from_proto(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        if attribute.type == AttributeProto.STRING:
            return value.decode()
        return value

    def _new_name(self, proto: NodeProto) -> str:
        """Return the node's name as one that a submodule can have, and a command line spell."""
        plain = "_".join(re.findall("[A-Za-z0-9]+", proto.name or proto.output[0]))
        if not plain[:1].isalpha():
            plain = f"{proto.op_type}_{plain}"
        name = plain
        number = 1
        while name in self._names:
            number += 1
            name = f"{plain}_{number}"
        self._names.add(name)
        return name


def _as_constant(value: Tensor) -> Tensor:
    """Weights become parameters. A node that has one counts as a layer when a latent is guessed."""
    if value.is_floating_point() and value.numel() > 1:
        return nn.Parameter(value, requires_grad=False)
    return value

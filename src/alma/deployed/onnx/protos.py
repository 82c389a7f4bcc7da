"""Find things in an ONNX file's messages, and name them."""

from collections.abc import Iterator
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

_STANDARD = ("", "ai.onnx")


def operator_of(node: NodeProto) -> str:
    if node.domain in _STANDARD:
        return node.op_type
    return f"{node.domain}.{node.op_type}"


def described(node: NodeProto) -> str:
    name = node.name or next(iter(node.output), "")
    return f"node {name[:100]!r} ({operator_of(node)})"


def opset_of(model: ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in _STANDARD)
    return max(versions, default=1)


def bodies_of(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield those inside branches and loops too."""
    for node in graph.node:
        yield node
        for body in bodies_of(node):
            yield from all_nodes(body)


def all_tensors(message: Any) -> Iterator[TensorProto]:
    """Yield every stored tensor, wherever in the message it lies."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if hasattr(value, "ListFields") else value:
                yield from all_tensors(member)


def stored_names(graph: GraphProto) -> set[str]:
    sparse = {tensor.values.name for tensor in graph.sparse_initializer}
    return sparse | {tensor.name for tensor in graph.initializer}


def read_from_outside(graph: GraphProto) -> set[str]:
    read = {output.name for output in graph.output}
    own = stored_names(graph) | {given.name for given in graph.input}
    for node in graph.node:
        read.update(node.input, read_by_bodies(node))
        own.update(node.output)
    return read - own - {""}


def read_by_bodies(node: NodeProto) -> list[str]:
    """Return the values from outside that the node's branches or loop read."""
    return sorted({name for body in bodies_of(node) for name in read_from_outside(body)})


def has_halves(model: ModelProto) -> bool:
    """Whether any part computes in half precision."""
    types = {tensor.data_type for tensor in all_tensors(model)}
    types.update(value.type.tensor_type.elem_type for value in model.graph.input)
    for node in all_nodes(model.graph):
        types.update(
            each.i for each in node.attribute if (node.op_type, each.name) == ("Cast", "to")
        )
    return bool(types & {TensorProto.FLOAT16, TensorProto.BFLOAT16})


def is_quantised(operator: str) -> bool:
    """Whether the operator rounds its own output, or something on the way to it."""
    name = operator.rpartition(".")[2]
    return name.startswith(("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm"))

"""Refuse a graph that asks for a huge tensor, as a few bytes can, before anything makes it."""

from collections.abc import Mapping

from onnx import (
    ModelProto,
    NodeProto,
    TypeProto,
    checker,
    defs,
    helper,
    shape_inference,
)
from torch import Tensor

from alma.deployed.onnx.protos import operator_of
from alma.deployed.onnx.tensors import require_room

_UNCLEAR = (shape_inference.InferenceError, checker.ValidationError, defs.SchemaError)
"""Where no shape can be inferred, running the node will say what is wrong with it."""


def require_room_for_values(model: ModelProto) -> None:
    """Check all that the file declares, and all that follows from that."""
    try:
        graph = shape_inference.infer_shapes(model, data_prop=True).graph
    except _UNCLEAR:
        graph = model.graph
    for value in (*graph.input, *graph.value_info, *graph.output):
        _require_room_for(value.type)


def require_room_for_node(node: NodeProto, constants: Mapping[str, Tensor], opset: int) -> None:
    """Check what shows only once the node's constants are worked out."""
    known = {name: constants[name] for name in node.input if name in constants}
    if node.op_type in ("Expand", "Tile") and node.input[1] in known:
        require_room(known[node.input[1]].tolist())
    # Broadcasts and products can be far larger than their parts.
    if len(known) < 2 or set(node.input) - {""} != known.keys():
        return
    types = {name: _type_of(value) for name, value in known.items()}
    try:
        schema = defs.get_schema(operator_of(node), opset)
        outputs = shape_inference.infer_node_outputs(schema, node, types)
    except _UNCLEAR:
        return
    for output in outputs.values():
        _require_room_for(output)


def _type_of(value: Tensor) -> TypeProto:
    element = helper.np_dtype_to_tensor_dtype(value.detach().numpy().dtype)
    return helper.make_tensor_type_proto(element, value.shape)


def _require_room_for(value: TypeProto) -> None:
    require_room([max(side.dim_value, 1) for side in value.tensor_type.shape.dim])

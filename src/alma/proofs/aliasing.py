"""Make sure that a write in place reaches the same tensors in the graph as in a real pass."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from alma.model.nested import tensors_in
from alma.proofs.refusals import Refusal, refusal


def memory_of(tensors: Iterable[Tensor]) -> set[StorageWeakRef]:
    """Identify the storages of these tensors, which may be an export's stand-ins."""
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}


def require_declared_views(graph: Graph) -> None:
    """Refuse a write to memory that an operation shares without saying so in its schema.

    The export removes writes by following the schemas, and would lose this one.
    """
    operations = [node for node in graph.nodes if hasattr(node.target, "_schema")]
    written = set[StorageWeakRef]()
    for node in operations:
        written |= _memory_in(_written_by(node))
    for node in operations:
        if not node.users or any(result.alias_info for result in node.target._schema.returns):
            continue
        if written & _memory_in([node]) & _memory_in(node.all_input_nodes):
            raise hidden_write(node.target._opname)


def hidden_write(operation: str) -> Refusal:
    return refusal(
        f"the model writes in place to memory that {operation} shares, which a graph cannot follow",
        "Use the operation that returns a new tensor, such as ReLU(inplace=False).",
    )


def _written_by(node: Any) -> list[Node]:
    if torch.Tag.inplace_view in node.target.tags:  # such as detach_, which changes no value
        return []
    declared = node.target._schema.arguments
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    given |= node.kwargs
    written: list[Any] = []
    for argument in declared:
        if argument.alias_info and argument.alias_info.is_write:
            value = given.get(argument.name)
            written += value if isinstance(value, list | tuple) else [value]
    return [each for each in written if isinstance(each, Node)]


def _memory_in(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    return memory_of(tensors_in([node.meta.get("val") for node in nodes]))

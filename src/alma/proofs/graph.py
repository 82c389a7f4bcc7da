"""The exported graph, with everything that does not depend on the input worked out."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from alma.model import Autoencoder
from alma.proofs.export import End, export
from alma.proofs.refusals import refusal, refusing

_FROM_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}


class Graph:
    """The operations of a pass on a batch like `inputs`, conversions of units included."""

    def __init__(self, model: Autoencoder, inputs: Tensor, end: End) -> None:
        program, self.batch = export(model, inputs, end), len(inputs)
        signature = program.graph_signature
        self.nodes: list[Node] = list(program.graph.nodes)
        named = {node.name: node for node in self.nodes}
        self.input, self.output = named[signature.user_inputs[0]], named[signature.user_outputs[0]]
        stored = program.state_dict | program.constants
        self.constants: dict[Node, Any] = {
            named[spec.arg.name]: _plain(stored[spec.target])
            for spec in signature.input_specs
            if spec.target is not None
        }
        """What does not depend on the input, computed as the model computes it."""
        for node in self.nodes:
            if _is_built_in(node) or node.target is operator.getitem:
                with refusing(f"{described(node)} cannot be read"):
                    self._fold(node)

    def varying(self, node: Node) -> list[Node]:
        """Return the arguments that depend on the input, once for each use."""
        found: list[Node] = []
        torch.fx.map_arg((node.args, node.kwargs), found.append)
        return [argument for argument in found if argument not in self.constants]

    def call(self, node: Node, value: Callable[[Node], Any]) -> Any:
        """Run one operation, with `value` for each of its arguments."""
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
        assert callable(node.target)
        return node.target(*args, **kwargs)

    def _fold(self, node: Node) -> None:
        name, varying = name_of(node), self.varying(node)
        if not varying or (name in _FROM_SHAPE and varying == [node.args[0]]):
            drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if not drawn and "empty" not in name:
                known = self.constants
                known[node] = self.call(node, lambda n: known[n] if n in known else filled(n, 0))


def _plain(stored: Any) -> Tensor:
    if type(stored) not in (Tensor, nn.Parameter):
        raise refusal(f"the model holds a {type(stored).__name__}", "Use plain tensors.")
    return stored.detach()


def filled(node: Node, value: float) -> Tensor:
    like = node.meta["val"]
    return torch.full(like.shape, value, dtype=like.dtype, device=like.device)


def _is_built_in(node: Node) -> bool:
    return getattr(node.target, "namespace", "") == "aten"


def name_of(node: Node) -> str:
    """An extension's operation keeps its prefix, so that its "relu" is not taken for PyTorch's."""
    if isinstance(node.target, torch._ops.OpOverload) and not _is_built_in(node):
        return node.target.name()
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def described(node: Node) -> str:
    """Name an operation, and the innermost of the user's modules that calls it."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    path, kind = stack[-1] if stack else ("", "")
    place = f" in {path[7:]} ({kind.rpartition('.')[2]})" if path.startswith("module.") else ""
    return name_of(node).removeprefix("_").removeprefix("native_") + place

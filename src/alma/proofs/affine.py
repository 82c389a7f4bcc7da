"""Turn each linear operation into a matrix, by running it, and carry its rounding along."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.fx import Node

from alma.proofs.graph import Graph, described, name_of
from alma.proofs.network import UNDERFLOW, rounding_of
from alma.proofs.refusals import refusal
from alma.rows import marked


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVES = _names(
    """alias cat channel_shuffle chunk clone concat concatenate constant_pad_nd copy detach expand
    flip gather hstack index index_select pad permute pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d replication_pad2d
    roll select select_scatter slice slice_scatter split split_with_sizes squeeze stack t tile
    transpose unbind unflatten flatten reshape movedim swapaxes narrow contiguous
    atleast_1d atleast_2d unfold unsqueeze upsample_nearest1d upsample_nearest2d upsample_nearest3d
    view _to_copy _unsafe_view _upsample_nearest_exact1d _upsample_nearest_exact2d"""
)
_SUMS = _names(
    """add sub subtract rsub neg negative sum mean avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"""
)
_PRODUCTS = _names("mul multiply matmul mm bmm addmm linear")
"""Linear in any one argument."""
_CONVOLUTIONS = _names(
    "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_BATCH_NORM = "_native_batch_norm_legit_no_training"
_LINEAR_IN_FIRST = _CONVOLUTIONS | {_BATCH_NORM, "div", "divide", "true_divide"}
_HUGE = 2.0**200
"""The input with which a linear operation is probed for its matrix. The bias vanishes beside it in
float64, and dividing by a power of two is exact."""


@dataclass(frozen=True)
class Affine:
    """A flat tensor of the model, as a function of s = (1, the inputs, the activations).

    What the model computes differs from `value` @ s by at most `error` @ |s|.
    """

    value: Any
    error: Any
    gain: float = 1.0

    def rows(self, places: Any) -> "Affine":
        return Affine(self.value[places], self.error[places], self.gain)

    def plus(self, other: "Affine", factor: float = 1.0) -> "Affine":
        """Return a sum that the model does not compute, and so does not round."""
        gain = max(self.gain, other.gain)
        return Affine(self.value + factor * other.value, self.error + other.error, gain)


def producer(node: Node) -> Node:
    """An entry of a tuple is read as one operation with whatever made the tuple."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def require_linear(graph: Graph, node: Node) -> None:
    made = producer(node)
    name, varying = name_of(made), graph.varying(made)
    if name in _PRODUCTS | _LINEAR_IN_FIRST:
        if len(varying) > 1 or (name in _LINEAR_IN_FIRST and varying != [made.args[0]]):
            raise refusal(
                f"the model uses {described(made)} with a factor that depends on the input"
            )
    elif name not in _MOVES | _SUMS:
        raise refusal(f"the model uses {described(made)}")
    addend = {"addmm": made.args[:1], "linear": made.args[2:]}.get(name, ())
    if varying and varying[0] in addend:  # the rounding of the constant product would be missed
        raise refusal(f"the model uses {described(made)} with a bias that depends on the input")
    if made.kwargs.get("rounding_mode") or made.target is torch.ops.aten.view.dtype:
        raise refusal(f"the model uses {described(made)} in a form that is not linear")
    if name in _CONVOLUTIONS and node.meta["val"].device.type != "cpu":
        raise refusal(
            f"an accelerator may round {described(made)} more coarsely than float32",
            "Run the model on the CPU (--device cpu).",
        )


def through(graph: Graph, node: Node, known: dict[Node, Affine], spare: int) -> Affine:
    """Apply a linear operation to what is `known` of its arguments.

    Each sum is taken to have `spare` more terms, for a kernel that adds it up with another.
    """
    made = producer(node)
    name, sources = name_of(made), graph.varying(made)
    like = [source.meta["val"] for source in sources]

    def run(flat: Tensor, exactly: bool, constants: dict[Node, Any] = graph.constants) -> Tensor:
        parts = iter(zip(flat.split([val.numel() for val in like]), like, strict=True))

        def value(argument: Node) -> Any:
            if argument in constants:
                constant = constants[argument]
                return constant.cpu().double() if exactly else constant
            part, val = next(parts)
            return (part if exactly else part.to(val.device, val.dtype)).reshape(val.shape)

        returned = graph.call(made, value)
        return (returned if made is node else returned[node.args[1]]).reshape(-1)

    zeros = torch.zeros(sum(val.numel() for val in like), dtype=torch.float64)
    if name in _MOVES:
        matrix, bias = _moved(lambda flat: run(flat, False).cpu().double(), zeros)
        cast = any(val.dtype != node.meta["val"].dtype for val in like)
        return mapped(
            [known[s] for s in sources], matrix, bias, bias.abs(), np.full(len(bias), cast)
        )
    if name == _BATCH_NORM:
        bias, size = run(zeros, True), run(zeros, True, _without_cancelling(graph, made))
        matrix = sparse.diags_array(((run(zeros + _HUGE, True) - bias) / _HUGE).numpy()).tocsr()
        operations = np.full(len(bias), 13)  # its root, division, products and sums, with room
    else:
        matrix, bias = probed(lambda flat: run(flat, True), zeros)
        # Beside the sum itself: a constant's cast, a factor and a bias.
        size, operations = bias, np.diff(matrix.indptr) + 4 + spare
    return mapped([known[source] for source in sources], matrix, bias, size.abs(), operations)


def _moved(run: Callable[[Tensor], Tensor], zeros: Tensor) -> tuple[Any, Tensor]:
    """Find the matrix and bias of an operation that only moves values, by running it on 1, 2, …"""
    bias, arrived = run(zeros), run(torch.arange(1.0, len(zeros) + 1))
    rows = marked(arrived != bias).numpy() if bias.isfinite().all() else np.arange(0)
    places = rows, arrived.numpy()[rows].astype(int) - 1
    return sparse.csr_array((np.ones(len(rows)), places), shape=(len(bias), len(zeros))), bias


def probed(run: Callable[[Tensor], Tensor], zeros: Tensor) -> tuple[Any, Tensor]:
    bias, columns = run(zeros), []
    for chosen in torch.arange(len(zeros)).split(256):
        basis = zeros.new_zeros(len(chosen), len(zeros)).scatter_(1, chosen[:, None], _HUGE)
        columns.append(sparse.csr_array(((torch.vmap(run)(basis) - bias) / _HUGE).numpy()))
    return sparse.vstack(columns).T.tocsr(), bias


def _without_cancelling(graph: Graph, norm: Node) -> dict[Node, Any]:
    """Return constants under which BatchNorm's bias and scaled mean add up, as their errors do."""
    constants = {n: graph.constants[n].abs() for n in norm.all_input_nodes if n in graph.constants}
    mean: Any = norm.args[3]
    return constants | {mean: -constants[mean]}


def mapped(
    parts: Sequence[Affine], matrix: Any, bias: Tensor, bias_size: Tensor, operations: Any
) -> Affine:
    """Return matrix @ parts + bias, where each row rounds that many `operations`."""
    whole = stacked(parts)
    value, error = whole.value, whole.error
    width, lengths = value.shape[1], abs(matrix)
    size = lengths @ (abs(value) + error) + constant(bias_size.numpy(), width)
    flushed = constant(UNDERFLOW * (operations + lengths.sum(1)), width)
    error = lengths @ error + sparse.diags_array(rounding_of(operations)) @ size + flushed
    gain = max(size.sum(1).max(initial=0), whole.gain)
    return Affine(matrix @ value + constant(bias.numpy(), width), error, float(gain))


def stacked(parts: Sequence[Affine]) -> Affine:
    value, error = (
        sparse.vstack(each, "csr")
        for each in zip(*((p.value, p.error) for p in parts), strict=True)
    )
    return Affine(value, error, max(part.gain for part in parts))


def constant(values: Any, width: int) -> Any:
    """Return rows that multiply only the leading 1 of s."""
    rows = np.arange(len(values))
    return sparse.csr_array((values, (rows, 0 * rows)), shape=(len(values), width))

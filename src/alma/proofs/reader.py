"""Read a model as a `Network`, or refuse it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from alma.model import Autoencoder
from alma.proofs.activations import activation
from alma.proofs.affine import producer, require_linear, through
from alma.proofs.export import End, reconstruction
from alma.proofs.graph import Graph, described, name_of
from alma.proofs.joint_steps import Maximum, Product, maximum, product
from alma.proofs.layering import Layering
from alma.proofs.network import Network
from alma.proofs.refusals import WITHOUT, refusal, refusing
from alma.proofs.relaxations import Activation, Square
from alma.rows import generator_for

MOST = 2**24
"""The largest product of the widest tensor and the count of all activations."""
_OTHER_KERNELS = 4
"""How much coarser than PyTorch's the curves may be in ONNX Runtime, or in a recurrent kernel."""

Step = tuple[Node, Activation] | Product | Maximum | None
"""An activation is its source and its curve. None is a linear step."""


class Reading(NamedTuple):
    network: Network
    is_root: bool
    """Whether a last square root was left out."""


def read(model: Autoencoder, sample: Tensor, end: End = reconstruction) -> Reading:
    """Return what `end` makes of one input shaped like `sample`, which is a batch of one."""
    single, pair = (
        _read(Graph(model, x, end), end, model.is_served)
        for x in (sample, torch.cat([sample, sample]))
    )
    if not _treats_rows_alike(single.network, pair.network):
        raise refusal("the model's output for one input depends on the rest of its batch")
    return single


def _read(graph: Graph, end: End, is_served: bool) -> Reading:
    output = graph.output
    is_root = end is not reconstruction and _is_root(output) and output not in graph.constants
    output = output.all_input_nodes[0] if is_root else output
    steps = _steps(graph, output)
    sizes = [_size(graph.input), *(_activations(node, step) for node, step in steps.items())]
    widest, total = max(*sizes, *map(_size, steps)), sum(sizes)
    _require_small(widest, total, graph.batch)
    has_products = any(isinstance(step, Product) for step in steps.values())
    layering = Layering(sizes[0], total, _OTHER_KERNELS if is_served or has_products else 1)
    known = {graph.input: layering.inputs}
    # A recurrent kernel adds its input's products and its state's in one sum.
    spare = widest // graph.batch * has_products
    for node, step in steps.items():
        if isinstance(step, Product):
            known[node] = layering.multiplied(step, *(known[each] for each in step.factors))
        elif isinstance(step, Maximum):
            known[node] = layering.largest(step, [known[each] for each in step.sources])
        elif step:
            known[node] = layering.curved(known[step[0]], step[1])
        else:
            with refusing(f"{described(node)} cannot be read"):
                known[node] = through(graph, node, known, spare)
            if not np.isfinite(known[node].value.data).all():
                raise refusal(
                    f"{described(node)} has a weight that is not finite", "Check the checkpoint."
                )
    gain = max(affine.gain for affine in known.values())
    layers = (*layering.layers, layering.layer(known[output], Square()))
    return Reading(Network(layers, gain, sizes[0]), is_root)


def _is_root(node: Node) -> bool:
    return name_of(node) == "sqrt" or (name_of(node) == "pow" and node.args[1:] == (0.5,))


def _require_small(widest: int, total: int, batch: int) -> None:
    if widest * total > MOST * batch**2:
        raise refusal(
            f"the model is too large, with {total:,} inputs and activations, and {widest:,} in one "
            "layer. Bounds are useful only on small models, where the product of the two is at "
            f"most {MOST:,}",
            WITHOUT,
        )


def _steps(graph: Graph, output: Node) -> dict[Node, Step]:
    """Return what the output depends on, in order."""
    if output in graph.constants:
        raise refusal("the model's output does not depend on its input", "Check its forward.")
    # At once, since finding a step's members takes long on a large tensor.
    sizes = [_size(n) for n in graph.nodes if n not in graph.constants and _is_tensor(n)]
    _require_small(max(sizes), _size(graph.input), graph.batch)
    needed, found = {output}, dict[Node, Step]()
    for node in reversed(graph.nodes):
        if node in needed and node is not graph.input:
            bend = activation(graph, node)
            found[node] = bend or product(graph, node) or maximum(graph, node)
            needed.update([bend[0]] if bend else graph.varying(producer(node)))
    steps = dict(reversed(found.items()))
    for node in (graph.input, *steps):
        if node in steps and not steps[node]:
            require_linear(graph, node)
        if (dtype := node.meta["val"].dtype) not in (torch.float32, torch.float64):
            cause = f"{described(node)} gives {dtype}"
            raise refusal(cause, "Proofs need float32 or float64 throughout, as after .float().")
    return steps


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _size(node: Node) -> int:
    return node.meta["val"].numel()


def _activations(node: Node, step: Step) -> int:
    if isinstance(step, Product):
        return 2 * step.places[0].size
    if isinstance(step, Maximum):
        return step.members.size - len(step.members)
    return _size(node) if step else 0


def _treats_rows_alike(single: Network, pair: Network) -> bool:
    """Whether a batch of two gives what each input gives by itself."""

    def run(network: Network, inputs: Tensor) -> Tensor:
        values = [inputs]
        for layer in network.layers[:-1]:
            # With no flat stretch left in any curve, a few random points expose every path.
            given = layer.linear(values)
            values.append((layer.curve(given) + given.asinh()).asinh())
        return network.layers[-1].linear(values)

    inputs = torch.randn(8, single.inputs, generator=generator_for("rows"), dtype=torch.float64)
    alone, together = run(single, inputs), run(pair, inputs.reshape(4, -1)).reshape(8, -1)
    return bool((alone - together).abs().max() <= 1e-9 * alone.abs().max())

"""Read a model as a `Network`, or refuse it."""

import itertools
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.fx import Node

from alma.model import Autoencoder
from alma.proofs.activations import activation
from alma.proofs.affine import Affine, constant, producer, require_linear, through
from alma.proofs.graph import Graph, described
from alma.proofs.network import ROUNDING, UNDERFLOW, Layer, Linear, Network
from alma.proofs.refusals import WITHOUT, refusal, refusing
from alma.proofs.relaxations import Activation, Square, Tanh
from alma.rows import generator_for

MOST = 2**24
"""The largest product of the widest tensor and the count of all activations."""

Steps = dict[Node, tuple[Node, Activation] | None]
"""What the output depends on, in order: each activation's source and curve, else None."""


def read(model: Autoencoder, sample: Tensor) -> Network:
    """Return what `model` does to one input shaped like `sample`, which is a batch of one."""
    graph = Graph(model, sample)
    steps = _steps(graph)
    widest = max(_size(node) for node in (graph.input, *steps))
    total = _size(graph.input) + sum(_size(node) for node, bend in steps.items() if bend)
    if widest * total > MOST:
        raise refusal(
            f"the model is too large, with {total:,} inputs and activations, and {widest:,} in one "
            "layer. Bounds are useful only on small models, where the product of the two is at "
            f"most {MOST:,}",
            WITHOUT,
        )
    network = _network(graph, steps)
    pair = Graph(model, torch.cat([sample, sample]))
    if not _treats_rows_alike(network, _network(pair, _steps(pair))):
        raise refusal("the model's output for one input depends on the rest of its batch")
    return network


def _steps(graph: Graph) -> Steps:
    if graph.output in graph.constants:
        raise refusal("the model's output does not depend on its input", "Check its forward.")
    needed, found = {graph.output}, Steps()
    for node in reversed(graph.nodes):
        if node in needed and node is not graph.input:
            found[node] = bend = activation(graph, node)
            needed.update([bend[0]] if bend else graph.varying(producer(node)))
    steps = dict(reversed(found.items()))
    for node in (graph.input, *steps):
        if node in steps and not steps[node]:
            require_linear(graph, node)
        if (dtype := node.meta["val"].dtype) not in (torch.float32, torch.float64):
            cause = f"{described(node)} gives {dtype}"
            raise refusal(cause, "Proofs need float32 or float64 throughout, as after .float().")
    return steps


def _size(node: Node) -> int:
    return node.meta["val"].numel()


def _network(graph: Graph, steps: Steps) -> Network:
    widths = [_size(graph.input), *(_size(node) for node, bend in steps.items() if bend)]
    edges = list(itertools.accumulate(widths, initial=1))

    def source(number: int, relative: float, absolute: float) -> Affine:
        value = sparse.eye_array(widths[number], edges[-1], k=edges[number], format="csr")
        return Affine(
            value, relative * value + constant(np.full(widths[number], absolute), edges[-1])
        )

    def layer(given: Affine, curve: Activation) -> Layer:
        return Layer(_linear(given.value, edges), _linear(given.error, edges), curve)

    known, layers = {graph.input: source(0, 0, 0)}, list[Layer]()
    for node, bend in steps.items():
        if bend:
            layers.append(layer(known[bend[0]], bend[1]))
            absolute = 8 * ROUNDING if isinstance(bend[1], Tanh) else UNDERFLOW
            known[node] = source(len(layers), 4 * ROUNDING, absolute)
        else:
            with refusing(f"{described(node)} cannot be read"):
                known[node] = through(graph, node, known)
            if not np.isfinite(known[node].value.data).all():
                raise refusal(
                    f"{described(node)} has a weight that is not finite", "Check the checkpoint."
                )
    gain = max(affine.gain for affine in known.values())
    return Network((*layers, layer(known[graph.output], Square())), gain)


def _linear(rows: Any, edges: list[int]) -> Linear:
    blocks = enumerate(rows[:, first:last] for first, last in itertools.pairwise(edges))
    matrices = {n: torch.from_numpy(b.T.toarray("C")) for n, b in blocks if b.count_nonzero()}
    return Linear(matrices, torch.from_numpy(rows[:, :1].toarray()[:, 0]))


def _treats_rows_alike(single: Network, pair: Network) -> bool:
    """Whether a batch of two gives what each input gives by itself."""

    def run(network: Network, inputs: Tensor) -> Tensor:
        values = [inputs]
        for layer in network.layers[:-1]:
            # With no flat stretch left in any curve, a few random points expose every path.
            given = layer.linear(values)
            values.append(layer.curve(given) + given.asinh())
        return network.layers[-1].linear(values)

    inputs = torch.randn(8, single.width, generator=generator_for("rows"), dtype=torch.float64)
    alone, together = run(single, inputs), run(pair, inputs.reshape(4, -1)).reshape(8, -1)
    return bool((alone - together).abs().max() <= 1e-10 * alone.abs().max())

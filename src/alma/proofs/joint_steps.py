"""Recognise the steps that read several values at once: products and maxima."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from alma.proofs.affine import probed, producer
from alma.proofs.graph import Graph, name_of

_POOLS = {f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in "123"}
_POOLS |= {f"{name}_with_indices" for name in _POOLS}
_SIGNS = dict.fromkeys((*_POOLS, "amax", "max", "maximum"), 1)
_SIGNS |= dict.fromkeys(("amin", "min", "minimum"), -1)


@dataclass(frozen=True)
class Product:
    """Each value is a sum of products. `places` are those of their factors: values × terms."""

    factors: tuple[Node, Node]
    places: tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Maximum:
    """Each value is the largest of its `members`, or with a `sign` of −1 the least."""

    sources: list[Node]
    members: np.ndarray
    """Values × places among all those of the sources. A short row repeats some."""
    sign: int


def product(graph: Graph, node: Node) -> Product | None:
    name, varying = name_of(node), graph.varying(node)
    if len(varying) != 2 or name not in ("mul", "multiply", "mm", "bmm", "matmul"):
        return None
    left, right = (_places(factor) for factor in varying)
    if name in ("mul", "multiply"):
        left, right = left[..., None], right[..., None]
    elif min(left.ndim, right.ndim) < 2:
        return None
    else:
        left, right = left[..., :, None, :], np.swapaxes(right, -1, -2)[..., None, :, :]
    first, second = (part.reshape(-1, left.shape[-1]) for part in np.broadcast_arrays(left, right))
    return Product((varying[0], varying[1]), (first, second))


def maximum(graph: Graph, node: Node) -> Maximum | None:
    made = producer(node)
    sign, sources = _SIGNS.get(name_of(made)), graph.varying(made)
    is_of_values = made is node or node.args[1] == 0
    if sign is None or not is_of_values or len(sources) < len(made.all_input_nodes):
        return None
    like = [source.meta["val"] for source in sources]

    def run(flat: Tensor) -> Tensor:
        parts = iter(zip((sign * flat).split([val.numel() for val in like]), like, strict=True))

        def value(_: Node) -> Any:
            part, val = next(parts)
            return part.reshape(val.shape)

        returned = graph.call(made, value)
        return sign * (returned if made is node else returned[0]).reshape(-1)

    # Among zeros, one large value shows in just the results that it is a member of.
    matrix, bias = probed(run, torch.zeros(sum(val.numel() for val in like), dtype=torch.float64))
    rows = np.split(matrix.indices, matrix.indptr[1:-1])
    if bias.any() or not all(map(len, rows)):
        return None
    count = max(map(len, rows))
    return Maximum(sources, np.stack([np.resize(row, count) for row in rows]), sign)


def _places(node: Node) -> np.ndarray:
    shape = tuple(node.meta["val"].shape)
    return np.arange(math.prod(shape)).reshape(shape)

"""Recognise an activation in the graph, however it is spelled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from alma.proofs.graph import Graph, filled, name_of
from alma.proofs.relaxations import (
    Activation,
    Clamp,
    Elu,
    Erf,
    Gelu,
    Silu,
    Softplus,
    Square,
    Tanh,
    TanhGelu,
)

_SIGMOID = Tanh(0.5, 0.5, 0.5)
_SELU = 1.6732632423543772, 1.0507009873554805
_SMOOTH: dict[str, Callable[..., Activation | None]] = {
    "tanh": Tanh,
    "sigmoid": lambda: _SIGMOID,
    "special_expit": lambda: _SIGMOID,
    "erf": Erf,
    "gelu": lambda approximate="none": Gelu() if approximate == "none" else TanhGelu(),
    "silu": Silu,
    "elu": lambda alpha=1.0, scale=1.0, input_scale=1.0: Elu(alpha * scale, scale, input_scale),
    "selu": lambda: Elu(_SELU[0] * _SELU[1], _SELU[1], 1.0),
    "celu": lambda alpha=1.0: Elu(alpha, 1.0, 1 / alpha),
    "softplus": lambda beta=1.0, threshold=20.0: Softplus(beta, threshold),
    "square": Square,
    "pow": lambda exponent: Square() if torch.as_tensor(exponent).eq(2).all() else None,
}
"""By operator: its curve, with the rounding margin, from its arguments after the first."""
_LEAKY = {"relu", "leaky_relu", "prelu", "_prelu_kernel", "abs"}
_CLAMPS = {"relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max"}
_CLAMPS |= {"maximum", "minimum", "max", "min"}
_ABOVE_ZERO = {"gt": True, "ge": True, "lt": False, "le": False}


def activation(graph: Graph, node: Node) -> tuple[Node, Activation] | None:
    """Return the input of `node` and its curve, if `node` is an activation."""
    name, varying = name_of(node), graph.varying(node)
    if name in ("max", "min") and getattr(node.target, "_overloadname", "") != "other":
        return None  # a reduction
    if len(varying) != 1:
        return _gated(graph, node)
    source = varying[0]
    if _shape(source) != _shape(node):
        return None

    def at(value: float) -> Tensor:
        given = graph.constants | {source: filled(source, value)}
        return _flat(graph.call(node, given.__getitem__), node)

    if name in _SMOOTH and source is node.args[0]:
        args, kwargs = torch.fx.map_arg((node.args[1:], node.kwargs), graph.constants.__getitem__)
        curve = _SMOOTH[name](*args, **kwargs)
        return None if curve is None else (source, curve)
    if name == "reciprocal" and (exponent := _exponent(source)):
        return exponent, Tanh(-0.5, 0.5, 0.5)
    if name in _LEAKY and source is node.args[0]:
        return source, leaky(-at(-1))
    if name in _CLAMPS:
        return source, Clamp(at(-torch.inf), at(torch.inf), _flat(0, node))
    return None


def _exponent(node: Node) -> Node | None:
    """Return z where `node` is 1 + exp(z), as in a sigmoid that is written out."""
    if name_of(node) != "add" or node.kwargs or node.args[1:] != (1,):
        return None
    power = node.all_input_nodes[0]
    return power.all_input_nodes[0] if name_of(power) == "exp" else None


def _gated(graph: Graph, node: Node) -> tuple[Node, Activation] | None:
    """Read where(x > 0, x, c·x), x·(x > 0) and max(x, c·x) as the leaky ReLU that they are."""
    name, args = name_of(node), node.args
    if name == "where" and len(args) == 3 and (test := _sign_test(args[0])):
        source, above_zero = test
        above, below = args[1:] if above_zero else args[:0:-1]
        leak = _multiple(graph, below, source) if above is source else None
        if leak is not None and _shape(source) == _shape(node):
            return source, leaky(leak)
    for first, second in (args, args[::-1]) if len(args) == 2 else ():
        if not isinstance(first, Node) or _shape(first) != _shape(node):
            continue
        if name == "mul" and _sign_test(second) == (first, True):
            return first, leaky(_flat(0, first))
        leak = _multiple(graph, second, first) if name in ("max", "maximum") else None
        if leak is not None and (leak <= 1).all():
            return first, leaky(leak)
    return None


def _sign_test(node: Any) -> tuple[Node, bool] | None:
    """Return the tensor that `node` compares with zero, and whether it is true above zero."""
    if isinstance(node, Node) and name_of(node) == "_to_copy":
        node = node.args[0]
    if not isinstance(node, Node) or name_of(node) not in _ABOVE_ZERO or node.args[1] != 0:
        return None
    return node.all_input_nodes[0], _ABOVE_ZERO[name_of(node)]


def _multiple(graph: Graph, node: Any, source: Node) -> Tensor | None:
    """Return the constant c for which `node` is c·`source`, if there is one."""
    if not isinstance(node, Node) or node in graph.constants:
        value = torch.as_tensor(graph.constants.get(node, node))
        return None if value.any() else _flat(0, source)
    if name_of(node) != "mul" or graph.varying(node) != [source] or _shape(node) != _shape(source):
        return None
    factor: Any = node.args[node.args[0] is source]
    return _flat(graph.constants.get(factor, factor), source)


def leaky(leak: Tensor) -> Clamp:
    return Clamp(torch.zeros_like(leak), torch.full_like(leak, torch.inf), leak)


def _shape(node: Node) -> Any:
    return getattr(node.meta.get("val"), "shape", None)


def _flat(value: Any, like: Node) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64).cpu().expand(_shape(like)).flatten()

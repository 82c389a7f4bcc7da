"""Plain operations between layers, such as `x * 2`, as each Keras saved them."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from alma.deployed.keras.backend import keras_on_torch
from alma.deployed.keras.containers import Origin
from alma.deployed.keras.refusals import Unreadable
from alma.deployed.keras.values import is_of_keras, plain

_ALIKE = """abs absolute add any clip concatenate divide exp expand_dims log logical_and logical_or
    max maximum mean min minimum multiply negative not_equal power relu reshape sigmoid sqrt square
    squeeze subtract sum tanh transpose true_divide"""
_OPERATIONS = {name.replace("_", ""): name for name in _ALIKE.split()} | {
    "addv2": "add",
    "clipbyvalue": "clip",
    "concat": "concatenate",
    "mul": "multiply",
    "neg": "negative",
    "pow": "power",
    "realdiv": "divide",
    "sub": "subtract",
    "truediv": "divide",
}
"""The function of `keras.ops` for each saved name, in lower case and without underscores."""
_KEYWORDS = {
    "y": "x2",
    "shape": "newshape",
    "perm": "axes",
    "clip_value_min": "x_min",
    "clip_value_max": "x_max",
    "slice_spec": "key",
}
_OF_TENSORFLOW = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")


def is_operation(entry: dict[str, Any], origin: Origin) -> bool:
    if not is_of_keras(entry):
        return False
    if origin.version < (3, 0):
        return entry["class_name"] in _OF_TENSORFLOW
    if "module" in entry:
        return str(entry["module"]).startswith("keras.src.ops.")
    # An .h5 file has no modules, and gives the layer Add and the operation Add one name.
    return not {"trainable", "layers"} & entry["config"].keys()


def operation(entry: dict[str, Any]) -> Callable[..., Any]:
    """Return a function of the arguments that the entry's calls were saved with."""
    kind, config = entry["class_name"], entry["config"]
    if kind == "TensorFlowOpLayer":
        return _from_node(config["node_def"], config.get("constants") or {})
    if kind in _OF_TENSORFLOW:
        name = re.sub(r"^(__operators__|math|nn)\.(reduce_)?", "", config["function"])
        return partial(_with_keras_keywords, _function(name))
    own = {key: plain(value) for key, value in config.items() if key not in ("name", "dtype")}
    return partial(_function(kind), **own)


def _function(name: str) -> Callable[..., Any]:
    key = name.lower().replace("_", "")
    if key == "getitem":
        return _sliced
    if key not in _OPERATIONS:
        raise Unreadable(f"alma does not know the operation {name!r}")
    return getattr(keras_on_torch().ops, _OPERATIONS[key])


def _sliced(values: Any, key: Any) -> Any:
    return operator.getitem(values, tuple(key) if isinstance(key, list) else key)


def _with_keras_keywords(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("name", None)
    return function(*args, **{_KEYWORDS.get(key, key): value for key, value in kwargs.items()})


def _from_node(node: dict[str, Any], constants: dict[str, Any]) -> Callable[..., Any]:
    """Read a node of a TensorFlow graph, whose constant arguments are stored by their places."""
    function, attributes = _function(node["op"]), node.get("attr", {})
    if "keep_dims" in attributes:
        function = partial(function, keepdims=attributes["keep_dims"].get("b", False))
    for name in attributes.keys() - {"keep_dims", "T", "Tidx", "Tshape", "Tdim", "Tperm"}:
        if not name.startswith("_"):
            raise Unreadable(f"alma does not know the attribute {name!r} of {node['op']}")

    def call(given: Any) -> Any:
        arguments = list(given) if isinstance(given, list) else [given]
        for place in sorted(constants, key=int):
            arguments.insert(int(place), plain(constants[place]))
        return function(*arguments)

    return call

"""The activations that a file may name, as the Keras that wrote it defined them."""

from typing import Any

from torch import Tensor

from alma.deployed.keras.containers import Origin
from alma.deployed.keras.refusals import Unreadable

_SINCE = {
    (2, 0): "elu hard_sigmoid linear relu selu sigmoid softmax softplus softsign tanh",
    (2, 2): "exponential",
    (2, 3): "swish",
    (2, 4): "gelu leaky_relu log_softmax relu6 silu",
    (2, 12): "mish",
    (3, 0): """celu glu hard_shrink hard_silu hard_swish hard_tanh log_sigmoid soft_shrink
        sparse_plus sparse_sigmoid sparsemax squareplus tanh_shrink""",
}
"""In an earlier file, such a name is that of a function of the user's."""


def hard_sigmoid_of_keras_2(values: Tensor) -> Tensor:
    """Keras 3 has the slope 1/6 under the same name."""
    return (0.2 * values + 0.5).clamp(0, 1)


def activation(name: Any, origin: Origin) -> Any:
    """Return what a Keras 3 layer takes as its activation."""
    if name is None:
        return None
    known = [names.split() for since, names in _SINCE.items() if since <= origin.version]
    if not any(name in names for names in known):
        said = name.get("config") if isinstance(name, dict) else name
        raise Unreadable(f"it has the custom activation {str(said)[:60]!r}")
    if name == "hard_sigmoid" and origin.version < (3, 0):
        return hard_sigmoid_of_keras_2
    return name

"""A model as the bounds see it: flat float64 layers, with a limit on the model's own rounding."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.proofs.relaxations import Activation

ROUNDING = 2.0**-24
"""The relative error of one float32 operation."""
UNDERFLOW = 2.0**-120
"""More than one float32 operation loses when it flushes a tiny value to zero."""


def rounding_of(operations: float) -> float:
    """Return the relative error of that many operations in a row, in any order."""
    return operations * ROUNDING / (1 - operations * ROUNDING)


@dataclass(frozen=True)
class Linear:
    """bias + Σ values[source] @ matrix. Source 0 is the input, and source k the k-th layer."""

    matrices: dict[int, Tensor]
    bias: Tensor

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        start = self.bias.expand(len(values[0]), -1)
        return sum((values[source] @ matrix for source, matrix in self.matrices.items()), start)


@dataclass(frozen=True)
class Layer:
    """curve(linear(values) + e), where the model's rounding e is at most error(|values|)."""

    linear: Linear
    error: Linear
    curve: Activation

    @property
    def width(self) -> int:
        return len(self.linear.bias)


@dataclass(frozen=True)
class Network:
    """The last layer's linear part is the model's output, and its curve is the square."""

    layers: tuple[Layer, ...]
    gain: float
    """No value inside the model exceeds this multiple of the largest source, or of 1."""

    @property
    def width(self) -> int:
        return self.layers[-1].width

    @property
    def size(self) -> int:
        """Return how many numbers the widest layer needs, to bound one box."""
        widths = [layer.width for layer in self.layers]
        return max(widths) * sum(widths)

    def digest(self) -> str:
        """Identify the function, so that a stored proof is never kept for another."""
        digest = hashlib.sha256()
        for layer in self.layers:
            linear, curve = layer.linear, layer.curve
            digest.update(repr((type(curve).__name__, [*linear.matrices])).encode())
            for part in (*linear.matrices.values(), linear.bias, *vars(curve).values()):
                digest.update(torch.as_tensor(part).numpy().tobytes())
        return digest.hexdigest()

    def values(self, inputs: Tensor) -> list[Tensor]:
        """Return every source: the inputs, and what each hidden layer makes of them."""
        values = [inputs]
        for layer in self.layers[:-1]:
            values.append(layer.curve(layer.linear(values)))
        return values

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.layers[-1].linear(self.values(inputs))

    def minus_input(self) -> "Network":
        """Return the network whose output is the residual, Y(x) − x."""
        *hidden, last = self.layers
        direct = last.linear.matrices.get(0, 0) - torch.eye(self.width, dtype=torch.float64)
        linear = replace(last.linear, matrices=last.linear.matrices | {0: direct})
        return replace(self, layers=(*hidden, replace(last, linear=linear)))

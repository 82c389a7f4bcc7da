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
    """The last layer's linear part is the model's output, and its curve that of the score."""

    layers: tuple[Layer, ...]
    gain: float
    """No value inside the model exceeds this multiple of the largest source, or of 1."""
    inputs: int

    @property
    def width(self) -> int:
        return self.layers[-1].width

    @property
    def size(self) -> int:
        """Return how many numbers the widest layer needs, to bound one box."""
        widths = [layer.width for layer in self.layers]
        return max(widths) * (self.inputs + sum(widths[:-1]))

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

    def ending_in(self, matrix: Tensor, bias: Tensor, direct: Tensor | None = None) -> "Network":
        """Return the network whose output is output @ matrix + bias + input @ direct, exactly."""
        *hidden, last = self.layers
        matrices = {source: each @ matrix for source, each in last.linear.matrices.items()}
        if direct is not None:
            matrices[0] = matrices.get(0, 0) + direct
        errors = {source: each @ matrix.abs() for source, each in last.error.matrices.items()}
        linear = Linear(matrices, last.linear.bias @ matrix + bias)
        error = Linear(errors, last.error.bias @ matrix.abs())
        return replace(self, layers=(*hidden, Layer(linear, error, last.curve)))

    def with_curve(self, curve: Activation) -> "Network":
        return replace(self, layers=(*self.layers[:-1], replace(self.layers[-1], curve=curve)))

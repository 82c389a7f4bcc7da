"""Test a network against the model that it was read from."""

import torch
from torch import Tensor

from alma.proofs.network import Network
from alma.proofs.refusals import refusal
from alma.proofs.zonotopes import enclose
from alma.rows import marked


def require_agreement(network: Network, inputs: Tensor, real: Tensor, share: float = 0.0) -> None:
    """`share` of each real value is allowed beside the network's own margin."""
    values, last = network.values(inputs), network.layers[-1]
    gaps = (real - last.linear(values)).abs() - share * real.abs()
    # Try the last layer's own rounding bound first. It is cheap, and often explains the gap.
    unsure = ~(gaps <= last.error([value.abs() for value in values])).all(1)
    for row in marked(unsure).tolist():
        doubt = rounding_at(network, inputs[row : row + 1])
        if doubt.isfinite().all() and not (gaps[row] <= doubt).all():
            raise refusal(
                f"the model's output differs from its graph's by {gaps[row].max():.2g}, which "
                "is more than float32 rounding explains",
                "Remove whatever depends on earlier calls, or on the batch's size.",
            )


def rounding_at(network: Network, point: Tensor) -> Tensor:
    """Return how far the model's rounding can move its output at one point."""
    output = network(point)
    found = enclose(network, point, point, output, torch.zeros_like(output))
    last = found.spans[-1]
    return torch.maximum(-last.low, last.high).where(found.finite[:, None], torch.inf)

"""Tighten one layer's span by substituting a line for each curve before it, as CROWN does.

A zonotope must take one slope for both sides of a curve. Here each side has its own, which in a
deep network of ReLUs keeps the spans from growing layer by layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from alma.proofs.network import Layer, Linear


@dataclass(frozen=True)
class Lines:
    """What stands in for one layer: a line below its curve, one above, and its rounding."""

    layer: Layer
    slopes: tuple[Tensor, Tensor]
    offsets: tuple[Tensor, Tensor]
    error: Tensor

    @classmethod
    def around(cls, layer: Layer, low: Tensor, high: Tensor, error: Tensor) -> "Lines":
        """On each side, take the chord or the tangent, whichever is nearer in the middle."""
        curve, middle, step = layer.curve, (low + high) / 2, 1e-4 * (high - low)
        slopes = curve.chord(low, high), curve.chord(middle - step, middle + step)
        (below, above), (other_below, other_above) = (curve.band(s, low, high) for s in slopes)
        tilt = (slopes[1] - slopes[0]) * middle
        lower, upper = other_below + tilt > below, other_above + tilt < above
        chosen = slopes[1].where(lower, slopes[0]), slopes[1].where(upper, slopes[0])
        offsets = other_below.where(lower, below), other_above.where(upper, above)
        return cls(layer, chosen, offsets, error)


def span_of(
    linear: Linear, earlier: list[Lines], low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the least and the most of `linear` over each box."""
    weights = {
        source: torch.cat([matrix, -matrix], 1).T.expand(len(low), -1, -1)
        for source, matrix in linear.matrices.items()
    }
    floor = torch.cat([linear.bias, -linear.bias]).expand(len(low), -1)

    def least(weight: Tensor, if_positive: Tensor, if_negative: Tensor) -> Tensor:
        parts = (
            weight.clamp(min=0) @ if_positive[..., None],
            weight.clamp(max=0) @ if_negative[..., None],
        )
        return (parts[0] + parts[1])[..., 0]

    for number, lines in reversed(list(enumerate(earlier, 1))):
        if (weight := weights.pop(number, None)) is None:
            continue
        passed = weight * torch.where(
            weight > 0, lines.slopes[0][:, None], lines.slopes[1][:, None]
        )
        bias = lines.layer.linear.bias
        floor = floor + least(weight, *lines.offsets)
        floor = floor + least(passed, bias - lines.error, bias + lines.error)
        for source, matrix in lines.layer.linear.matrices.items():
            weights[source] = weights.get(source, 0) + passed @ matrix.T
    floor = floor + least(weights[0], low, high) if 0 in weights else floor
    return floor[:, : len(linear.bias)], -floor[:, len(linear.bias) :]

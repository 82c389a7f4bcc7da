"""Restate a score that is a quadratic form as a plain sum of squares.

A product is read as a difference of two squares, which hides that the whole is convex. As a sum of
squares, it lies above its tangents, and its bounds are as tight as those of the mean square.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.proofs.network import Layer, Linear, Network
from alma.proofs.relaxations import Square
from alma.proofs.totals import Squares
from alma.proofs.zonotopes import Enclosure

_NOISE = 1e-12
"""Eigenvalues below this share of the form's size are those of float64's rounding."""
_MOST_VALUES = 4096


@dataclass(frozen=True)
class Restated(Squares):
    """The real score still rounds as `last`, the layer that the squares replace, says."""

    last: Layer
    squared: tuple[int, ...]
    sources: tuple[int, ...]
    dropped: float
    """The size of the largest eigenvalue that was left out."""

    def doubt(self, found: Enclosure) -> Tensor:
        total = self.last.error(found.sizes)[:, 0]
        for source in self.squared:
            span = found.spans[source - 1]
            moved = span.error * (2 * torch.maximum(-span.low, span.high) + 3 * span.error)
            total = total + (moved @ self.last.linear.matrices[source].abs())[:, 0]
        # What the squares read may round too, but that is a part of their spans' errors.
        length = 1 + sum(found.sizes[source].square().sum(1) for source in self.sources)
        return total + self.dropped * length


def as_squares(network: Network) -> tuple[Network, Restated] | None:
    """Return a network whose squared outputs add up to this one's only output, if there is one."""
    *hidden, last = network.layers
    squared = tuple(last.linear.matrices)
    if not all(source and isinstance(hidden[source - 1].curve, Square) for source in squared):
        return None
    inner = [hidden[source - 1].linear for source in squared]
    widths = {source: len(each) for part in inner for source, each in part.matrices.items()}
    if not widths or sum(widths.values()) > _MOST_VALUES:
        return None

    def rows_of(part: Linear) -> Tensor:
        blank = {s: part.bias.new_zeros(width, len(part.bias)) for s, width in widths.items()}
        return torch.cat([part.bias[None], *(blank | part.matrices).values()])

    terms = torch.cat([rows_of(part) for part in inner], 1)
    weights = torch.cat([last.linear.matrices[source][:, 0] for source in squared])
    form = (terms * weights) @ terms.T
    form[0, 0] += last.linear.bias[0]
    values, vectors = torch.linalg.eigh(form)
    noise = _NOISE * float(terms.square().sum(0) @ weights.abs() + last.linear.bias.abs().sum())
    if values[0] < -noise or values[-1] <= noise:
        return None
    roots = vectors[:, values > noise] * values[values > noise].sqrt()
    matrices = dict(zip(widths, roots[1:].split(list(widths.values())), strict=True))
    layer = Layer(Linear(matrices, roots[0]), Linear({}, 0 * roots[0]), Square())
    total = Restated(last, squared, tuple(widths), 2 * noise)
    return replace(network, layers=(*hidden, layer)), total

"""The forward pass: enclose every layer in a zonotope, centre + Σ εᵢ·generatorᵢ with |εᵢ| ≤ 1.

The first generators are the input's, so the output keeps its correlation with the input.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from alma.proofs.back_substitution import Lines, span_of
from alma.proofs.ball import Ball
from alma.proofs.network import Linear, Network

_LARGEST = 1e17
"""Below this, float32 can square and sum a layer without overflow."""
_LARGE = 2**17
"""From this `Network.size` on, splits are too few to mend loose spans, so those are tightened."""


@dataclass(frozen=True)
class Span:
    """What one layer's curve may receive, for each box."""

    low: Tensor
    high: Tensor
    bias: Tensor
    """The layer's bias. In the last layer, it has the output's target, `aim`, subtracted."""
    error: Tensor
    """How much of the span, on each side, allows for the model's float32 rounding."""
    slope: Tensor
    bend: Tensor
    """The height of the band around the curve at that `slope`, over the span's width."""
    reach: Tensor
    """How far each input moves each value: (boxes, inputs, width)."""


@dataclass(frozen=True)
class Enclosure:
    spans: list[Span]
    centre: Tensor
    generators: Tensor
    """With `centre`, the output apart from the last span's `error`: (boxes, generators, width)."""
    finite: Tensor
    """False where the model might overflow, so that nothing here holds."""
    sizes: list[Tensor]
    """The most that each source may be, either way."""
    round_part: Tensor | None = None
    """Under an L2 budget: further generators, whose ε lie in the unit ball."""


def enclose(
    network: Network,
    low: Tensor,
    high: Tensor,
    aim: Tensor,
    doubt: Tensor,
    ball: Ball | None = None,
) -> Enclosure:
    """Enclose output − aim over each box, where `aim` is known to within `doubt`."""
    centres, generators = [(low + high) / 2], {0: torch.diag_embed((high - low) / 2)}
    middles, radii, sizes = [centres[0]], [(high - low) / 2], [torch.maximum(-low, high)]
    spans, lines, count = [], list[Lines](), network.inputs
    for number, layer in enumerate(network.layers, 1):
        centre, middle, error = layer.linear(centres), layer.linear(middles), layer.error(sizes)
        bias = layer.linear.bias
        if number == len(network.layers):
            centre, middle, bias, error = centre - aim, middle - aim, bias - aim, error + doubt
        moved = centre.new_zeros(len(low), count, layer.width)
        for source, matrix in layer.linear.matrices.items():
            moved[:, : generators[source].shape[1]] += generators[source] @ matrix
        lengths = moved.abs()
        # Plain intervals are the tighter of the two where a box is wide.
        radius, plain = lengths.sum(1), _absolute(layer.linear)(radii)
        least = torch.maximum(centre - radius, middle - plain) - error
        most = torch.minimum(centre + radius, middle + plain) + error
        if network.size > _LARGE and 1 < number < len(network.layers):
            tighter = span_of(layer.linear, lines, low, high)
            least, most = least.fmax(tighter[0] - error), most.fmin(tighter[1] + error)
            most = most.maximum(least)
        if ball is not None:
            shift, round_part = ball.as_generators(low, high, moved)
            extent = round_part.norm(dim=1) + ball.others(lengths).sum(1) + error
            least = least.maximum(centre + shift - extent)
            most = most.minimum(centre + shift + extent).maximum(least)
        slope = layer.curve.chord(least, most)
        below, above = layer.curve.band(slope, least, most)
        reach = lengths[:, : network.inputs].clone()
        bend = (above - below) / (most - least).clamp(min=1e-300)
        spans.append(Span(least, most, bias, error, slope, bend, reach))
        if number == len(network.layers):
            break
        if network.size > _LARGE:
            lines.append(Lines.around(layer, least, most, error))
        still_read = {
            source for later in network.layers[number:] for source in later.linear.matrices
        }
        generators = {source: kept for source, kept in generators.items() if source in still_read}
        own = torch.diag_embed((above - below) / 2 + slope.abs() * error)
        generators[number] = torch.cat([moved.mul_(slope[:, None]), own], 1)
        centres.append(slope * centre + (above + below) / 2)
        count += layer.width
        floor, ceiling = layer.curve.band(torch.zeros_like(slope), least, most)
        middles.append((floor + ceiling) / 2)
        radii.append((ceiling - floor) / 2)
        sizes.append(torch.maximum(-floor, ceiling))
    largest = torch.cat([*sizes, aim.abs() + doubt], 1).amax(1).clamp(min=1)
    finite = (network.gain * largest < _LARGEST) & (centre + radius).isfinite().all(1)
    if ball is not None:
        return Enclosure(spans, centre + shift, ball.others(moved), finite, sizes, round_part)
    return Enclosure(spans, centre, moved, finite, sizes)


def _absolute(linear: Linear) -> Linear:
    matrices = {source: matrix.abs() for source, matrix in linear.matrices.items()}
    return Linear(matrices, torch.zeros_like(linear.bias))


def nearest(found: Enclosure, steps: int) -> tuple[Tensor, Tensor]:
    """Return about the zonotope's nearest point to zero, and its ε. No bound relies on it.

    This is accelerated projected descent, with a step for each generator, and restarts.
    """
    centre, (generators, count) = found.centre, _with_round_part(found)
    lengths = generators.norm(dim=2, keepdim=True).clamp(min=1e-100)
    if count:  # one step for all, under which projecting on the ball is scaling
        lengths[:, :count] = lengths[:, :count].amax(1, keepdim=True)
    # Dividing by the length, not its square, lets the short generators reach their ends first.
    scaled = generators * lengths.rsqrt()
    gram = scaled.mT @ scaled
    curvature = torch.linalg.matrix_norm(gram @ gram).sqrt()[:, None, None]
    pull = (generators / (lengths * curvature).clamp(min=1e-200)).mT
    point = ahead = centre.new_zeros(len(centre), 1, generators.shape[1])
    age = centre.new_zeros(len(centre), 1, 1)
    for _ in range(steps):
        residual = torch.baddbmm(centre[:, None], ahead, generators)
        moved = torch.baddbmm(ahead, residual, pull, alpha=-1)
        moved[..., :count] /= moved[..., :count].norm(dim=2, keepdim=True).clamp(min=1)
        moved.clamp_(-1, 1)
        change = moved - point
        uphill = ((ahead - moved) * change) @ lengths > 0
        age = torch.where(uphill, 0, age + 1)
        point, ahead = moved, moved + change * (age / (age + 3))
    return centre + (point @ generators)[:, 0], point[:, 0]


def _with_round_part(found: Enclosure) -> tuple[Tensor, int]:
    """Return all the generators, and how many of the first have their ε in a ball."""
    if found.round_part is None:
        return found.generators, 0
    return torch.cat([found.round_part, found.generators], 1), found.round_part.shape[1]


def farthest(found: Enclosure, steps: int) -> tuple[Tensor, Tensor]:
    """Return an upper bound on the zonotope's length, and the ε of a far corner.

    For rows gᵢ, with the centre among them, and any weights dᵢ > 0, Cauchy–Schwarz gives
    ‖Σ εᵢgᵢ‖² ≤ Σdᵢ · λ_max(Σ gᵢᵀgᵢ/dᵢ). The best weights solve a semidefinite programme, which
    a power iteration on a few directions approaches. The rows of a ball share a weight, which
    counts once.
    """
    centre, (generators, count) = found.centre, _with_round_part(found)
    in_ball = slice(1, 1 + count)
    rows = torch.cat([centre[:, None], generators], 1).nan_to_num(0, 0, 0)
    seeded = torch.Generator().manual_seed(0)
    directions = torch.randn(centre.shape[1], 8, generator=seeded, dtype=rows.dtype)
    for _ in range(steps):
        votes = rows @ directions
        weights = votes.norm(dim=2, keepdim=True).clamp(min=1e-100)
        weights[:, in_ball] = weights[:, in_ball].norm(dim=1, keepdim=True).clamp(min=1e-100)
        directions = rows.mT @ (votes / weights)
    # A row that those few directions miss would otherwise dominate the eigenvalue.
    scale = torch.linalg.matrix_norm(directions)[:, None, None]
    weights = torch.maximum(weights, 0.05 * scale * rows.norm(dim=2, keepdim=True))
    total = weights.sum((1, 2))
    if count:
        weights[:, in_ball] = weights[:, in_ball].amax(1, keepdim=True)
        total = weights[:, [0, *range(count, weights.shape[1])]].sum((1, 2))
    spread = (rows.mT @ (rows / weights)).nan_to_num(0, 0, 0)
    length = (total * torch.linalg.eigvalsh(spread)[:, -1]).sqrt()
    return length, (votes[:, 1:] @ votes[:, :1].mT)[..., 0].sign()

"""Cover all that a threat allows with boxes, and perhaps a ball."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma.problem.threats.feasible_region import FeasibleRegion
from alma.problem.threats.swaps import Swaps
from alma.problem.threats.threat import Threat
from alma.proofs.ball import Ball
from alma.proofs.boxes import Boxes
from alma.proofs.network import ROUNDING
from alma.proofs.refusals import refusal

MOST_COMBINATIONS = 4096


class Cover(NamedTuple):
    boxes: Boxes
    margin: Tensor
    """How far rounding may leave them."""
    ball: Ball | None
    legal: Callable[[Tensor, Tensor], Tensor] | None


def covering(threat: Threat, inputs: Tensor, indices: Sequence[int]) -> Cover:
    """Constraints are left out, so a proof holds for more than they allow."""
    clean, region = flat(inputs), threat.around(inputs.cpu().double(), indices)
    given = (*region.box, torch.zeros(()) if region.increment is None else region.increment)
    low, high, increment = (flat(part.expand_as(inputs)) for part in given)
    whole = [
        (side / increment).round().mul(increment).where(increment > 0, side) for side in (low, high)
    ]
    margin = 4 * ROUNDING * (clean.abs() + high - low) * (high > low)
    margin += torch.maximum((whole[0] - low).abs(), (whole[1] - high).abs())
    boxes, ball = Boxes.whole(whole[0], whole[1], increment), None
    if threat.norm == "l2" and math.isfinite(threat.eps):
        scale = flat(torch.as_tensor(region.reach).double().expand_as(inputs)) * (high > low)
        wider = 1 + (margin / scale).where(scale > 0, 0).norm(dim=1, keepdim=True) + 16 * ROUNDING
        ball = Ball(clean, scale * wider)
    if isinstance(region, FeasibleRegion) and region.swaps:
        boxes, margin = _for_each_choice(boxes, margin, region.swaps, inputs.cpu().double())

    def legal(rows: Tensor, change: Tensor) -> Tensor:
        return flat(region.select(rows).legal(change.reshape(-1, *inputs.shape[1:])))

    return Cover(boxes, margin, ball, legal if ball or threat.has_row_rules else None)


def _for_each_choice(
    boxes: Boxes, margin: Tensor, swaps: Swaps, clean: Tensor
) -> tuple[Boxes, Tensor]:
    """Split each input's box by the members of its categories."""
    combinations, place_values = swaps.numbering()
    digits, parts = place_values.long(), []
    if combinations.max() > MOST_COMBINATIONS:
        raise refusal(
            f"an input's categories have over {MOST_COMBINATIONS:,} combinations",
            "Freeze some of their members, with a tolerance of 0.",
        )
    for number in range(int(combinations.max())):
        change = flat(swaps.change(swaps.nth((number // digits).view_as(swaps.clean)), clean))
        margin = margin.maximum(4 * ROUNDING * (flat(clean).abs() + change.abs()) * (change != 0))
        moved = replace(boxes, low=boxes.low + change, high=boxes.high + change)
        parts.append(moved[number < combinations])
    return Boxes.joined(parts), margin


def flat(batch: Tensor) -> Tensor:
    return batch.detach().cpu().double().reshape(len(batch), -1)

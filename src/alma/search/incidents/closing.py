"""Close a small gap to the threshold, where many windows in a row must give way together.

Steps that move every reading alike pass a change along such a chain too slowly. These follow the
gradient itself with Nesterov's momentum, and take their length from the gap, as Polyak's do.
"""

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.problem.problem import WON
from alma.rows import marked, row_max, row_sum, spread
from alma.search.best import Best
from alma.search.incidents.incident_batch import IncidentBatch
from alma.search.losses import Loss

_MOMENTUM = 0.95
_OF_THE_GAP, _BEYOND = 0.15, 0.002
"""A step aims to close this share of the gap, which ends that share past the threshold."""
_LONGEST = 0.2
"""The most that one step moves a value, as a share of its reach."""
_NEAR = 0.5
"""A gap counts as small up to this share of the threshold."""
_PROGRESS = 0.9
"""An incident is given up unless half of the steps shrink its gap to this share."""


def closed(batch: IncidentBatch, loss: Loss, start: Tensor, steps: int) -> Tensor:
    """Return `start`, or where it was near to the threshold a better point."""
    best, threshold = Best(start, batch.judge(start)), abs(batch.problem.goal.threshold or 0)
    rows = marked((best.gain < WON) & (batch.gap(best.gain) < _NEAR * threshold))
    if not len(rows) or batch.noisy or batch.region.increment is not None:
        return start
    part = batch.select(rows)
    part = part.within(region := part.region.settled_on(start[rows]))
    last = point = start[rows]
    earlier, is_hopeful = part.gap(best.gain[rows]), torch.ones_like(rows, dtype=torch.bool)
    for taken in range(1, steps + 1):
        gain, gradient = part.slope(point, loss, Relaxation.even(point), taken)
        assert gain is not None
        best = best.keep_rows(rows, Best(point, gain.where(is_hopeful, -torch.inf)))
        is_hopeful &= gain < WON
        if taken == steps // 2:
            is_hopeful &= part.gap(best.gain[rows]) < _PROGRESS * earlier
        if not is_hopeful.any():
            break
        (low, high), gap = region.box, part.gap(gain) + _BEYOND * threshold
        is_stopped = ((point >= high) & (gradient > 0)) | ((point <= low) & (gradient < 0))
        direction = gradient.masked_fill(is_stopped, 0) * region.reach
        length = _OF_THE_GAP * gap / row_sum(direction.square()).clamp(min=1e-30)
        length = length.minimum(_LONGEST / row_max(direction.abs()).clamp(min=1e-30))
        reached = region.project(point + spread(length, point) * direction * region.reach)
        last, point = reached, region.project(reached + _MOMENTUM * (reached - last))
    return best.delta

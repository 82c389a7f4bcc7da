"""Set a detector's threshold at a quantile of its scores on normal data."""

import copy
from dataclasses import replace

import numpy as np
import torch

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Tracer
from alma.problem.goals.alarms import Alarm
from alma.search.batch_size import BatchSize


def scores_on(goal: Alarm, tracer: Tracer, samples: Samples) -> torch.Tensor:
    wanted = replace(goal.wanted, served=True)

    def scored(rows: list[int]) -> torch.Tensor:
        inputs = samples.take(rows).to(tracer.device)
        return goal.clean(tracer, inputs, rows, rows, wanted).score.cpu()

    batches = BatchSize.suited_to(tracer, samples, 1 if samples.mixed else None)
    return torch.cat(list(batches.over(range(len(samples)), scored)))


def at_quantile(goal: Alarm, tracer: Tracer, normal: Samples) -> Alarm:
    """Interpolate between scores, as `numpy.quantile` does."""
    assert goal.quantile is not None
    scores = scores_on(goal, tracer, normal).double().numpy()
    if not np.isfinite(scores).all():
        raise AlmaError("The model returns NaN or infinity for some normal inputs. Remove those.")
    settled = copy.copy(goal)
    settled.threshold = float(np.quantile(scores, goal.quantile))
    settled.files = (*goal.files, *normal.files)
    settled.notes = (
        *goal.notes,
        f"The threshold is the {goal.quantile:g} quantile of {len(scores):,} normal inputs.",
    )
    return settled

"""Set a detector's threshold at a quantile of its scores on normal data."""

import copy

import numpy as np

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Tracer
from alma.problem.goals.alarms import Alarm
from alma.search.detector_scores import scores_on


def at_quantile(goal: Alarm, tracer: Tracer, normal: Samples) -> Alarm:
    """Interpolate between scores, as `numpy.quantile` does."""
    assert goal.quantile is not None
    scores = scores_on(goal, tracer, normal).double().numpy()
    if not np.isfinite(scores).all():
        raise AlmaError("The model returns NaN or infinity for some normal inputs. Remove those.")
    settled = copy.copy(goal)
    settled.threshold = float(np.quantile(scores, goal.quantile))
    settled.notes = (
        *goal.notes,
        f"The threshold is the {goal.quantile:g} quantile of {len(scores):,} normal inputs.",
    )
    return settled

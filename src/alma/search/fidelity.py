"""How well a model reconstructs its clean inputs."""

from statistics import fmean

import torch
from torch import Tensor

from alma.problem.scores import Scores
from alma.rows import evenly_spaced
from alma.search.attack import Attack


def unexplained(attack: Attack, scores: Scores, least_variance: float = 0.01) -> float | None:
    """Return the clean squared error as a share of the inputs' variance.

    A detector is meant to reconstruct faults badly, so only its quiet inputs count. Where most
    raise an alarm, the few others are no sample of normal data, and there is no answer.
    """
    attack, scores = attack.clean_passes(scores)
    goal, samples, tracer = attack.problem.goal, attack.samples, attack.problem.tracer
    if tracer.model.hints.returns_score:
        return None
    judged = torch.ones_like(scores.index, dtype=torch.bool)
    if goal.stops_at_threshold:
        judged = goal.met(scores.clean_score) != goal.higher_is_worse
        if 2 * judged.sum() <= len(judged):
            return None
    axis = column_axis(attack)
    if axis is None:
        count = min(max(2**22 // samples.values_each, 16), 512)
        taken = (samples.take([index]) for index in evenly_spaced(len(samples), count))
        rows = [tracer.model.reconstructed(row).flatten() for row in taken]
        spread = max(
            float(torch.cat(rows).var(correction=0)), least_variance * samples.bounded, 1e-30
        )
        return float(scores.clean_error[judged].square().mean()) / fmean(map(len, rows)) / spread

    def by_column(batch: Tensor) -> Tensor:
        return batch.movedim(axis % (batch.ndim - 1) + 1, 0).flatten(1)

    # Each column counts alike, or one large column would hide the rest.
    most, quiet = max(2**16 // samples.values_each, 16), scores.index[judged]
    indices = quiet[evenly_spaced(len(quiet), most)].tolist()
    inputs = attack.inputs(indices)
    outputs = tracer.direct().on(indices).reconstruct(inputs, indices)
    errors = by_column(outputs - tracer.model.reconstructed(inputs)).square().mean(1)
    every = by_column(attack.inputs(evenly_spaced(len(samples), most)))
    varies = every.amax(1) > every.amin(1)
    if not varies.any():
        return float(errors.mean() / every.var(correction=0).clamp(min=1e-30))
    # Capped, so that no one column that hardly varies fails the model.
    return float((errors / every.var(1, correction=0))[varies].clamp(max=2).mean())


_MOST_COLUMNS = 256


def column_axis(attack: Attack) -> int | None:
    """Return the axis of one input that holds its columns, if it has few enough to list."""
    samples, axis = attack.samples, attack.problem.threat.column_axis
    if samples.table:
        axis = samples.table.column_axis
    elif len(samples.shape) == 1 and not samples.bounded:
        axis = 0
    return None if axis is None or samples.shape[axis] > _MOST_COLUMNS else axis

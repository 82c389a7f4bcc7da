"""How well a model reconstructs its clean inputs."""

from statistics import fmean

import torch
from torch import Tensor

from alma.analysis.columns import column_axis
from alma.rows import evenly_spaced
from alma.search.attack import Attack


def unexplained(attack: Attack, scores: dict[str, Tensor], least_variance: float = 0.01) -> float:
    """Return the clean squared error as a share of the inputs' variance."""
    samples, tracer = attack.samples, attack.problem.tracer
    axis = column_axis(attack)
    if axis is None:
        count = min(max(2**22 // samples.values_each, 16), 512)
        rows = [samples.take([index]).flatten() for index in evenly_spaced(len(samples), count)]
        spread = max(
            float(torch.cat(rows).var(correction=0)), least_variance * samples.bounded, 1e-30
        )
        return float(scores["clean_error"].square().mean()) / fmean(map(len, rows)) / spread
    # Each column counts alike, or one large column would hide the rest.
    indices = evenly_spaced(len(samples), max(2**16 // samples.values_each, 16))
    inputs = attack.inputs(indices)
    outputs = tracer.direct().on(indices).reconstruct(inputs, indices)
    inputs, outputs = (t.movedim(axis % (t.ndim - 1) + 1, 0).flatten(1) for t in (inputs, outputs))
    errors, spreads = (outputs - inputs).square().mean(1), inputs.var(1, correction=0)
    varies = inputs.amax(1) > inputs.amin(1)
    if not varies.any():
        return float(errors.mean() / inputs.var(correction=0).clamp(min=1e-30))
    # Capped, so that no one column that hardly varies fails the model.
    return float((errors / spreads)[varies].clamp(max=2).mean())

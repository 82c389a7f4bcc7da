"""Diagnose an input by itself, where the diagnosis made on a few sample inputs does not suit it."""

import math
from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from alma.gradients import Diagnosis, Relaxation
from alma.gradients.trials import SOUND, attempt
from alma.model import Trace
from alma.problem.problem import Problem
from alma.rows import marked
from alma.search.examination import Sample, diagnosed, trial_at

TESTING, DIAGNOSING = 1.5, 8
"""About the steps that it costs to test an input's gradient, and to diagnose it anew."""
_REPAIRED = 0.2
"""The share of the change under noise that a repaired gradient is expected to predict."""


def rediagnosed(
    problem: Problem, usual: Diagnosis, repaired: bool, sample: Sample
) -> list[tuple[list[int], Diagnosis]]:
    """Return the rows whose gradient fails a test, in groups that have one diagnosis.

    A row's diagnosis depends on that row alone. It is the `usual` one if nothing more was found.
    """
    groups: dict[Hashable, tuple[list[int], Diagnosis]] = {}
    for row in _ill_served(problem, usual, repaired, sample):
        alone = Sample(sample.inputs[row : row + 1], [sample.indices[row]])
        own = _beside(usual, diagnosed(problem, alone))
        groups.setdefault(own and _identity(own, usual, row), ([], own or usual))[0].append(row)
    return list(groups.values())


def _ill_served(problem: Problem, usual: Diagnosis, repaired: bool, sample: Sample) -> list[int]:
    clean, noisy, wanted = trial_at(problem, sample)
    points, widths = sample.inputs, Relaxation.even(sample.inputs, 2)

    def run(images: Tensor) -> Trace:
        if repaired:
            return usual.trace(clean.tracer, images, wanted, clean.seeds, widths)
        return clean.tracer.trace(images, wanted, clean.seeds)

    trial = attempt(run, points, noisy, clean)
    if trial is None:
        return list(range(len(points)))
    # Noise may flip nothing in a repaired model, but it must move a smooth one.
    shares = trial.by_row.nan_to_num(1.0 if repaired else 0.0)
    return marked(shares < (_REPAIRED if repaired else SOUND)).tolist()


def _beside(known: Diagnosis, own: Diagnosis) -> Diagnosis | None:
    """Return a row's diagnosis with the sample's measurements, or None if it adds nothing."""
    more = own.repaired - known.repaired or own.blind > known.blind
    if not (more or (own.has_repairs and own.own_gradient_leads < known.own_gradient_leads)):
        return None
    # Rounded, so that rows which are alike get the very same diagnosis.
    rounded = {key: 2.0 ** round(math.log2(size)) for key, size in own.measured.movements.items()}
    measured = replace(
        own.measured,
        movements=rounded | known.measured.movements,
        outside=own.measured.outside | known.measured.outside,
    )
    return replace(own, measured=measured)


def _identity(own: Diagnosis, usual: Diagnosis, row: int) -> Hashable:
    if own.measured.outside.keys() - usual.measured.outside.keys():
        return row
    flags = own.own_gradient_runs, own.own_gradient_leads, own.has_repairs, own.measured.irregular
    return own.blockers, flags, frozenset(own.measured.movements.items())

"""Give a search of its own to each input that the sample's diagnosis does not suit."""

import math
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from alma.gradients import Diagnosis, Relaxation
from alma.gradients.trials import SOUND, attempt
from alma.model import Trace
from alma.rows import marked
from alma.search.batch import PerInput
from alma.search.search import Search

_REPAIRED = 0.2
"""The share of the change under noise that a repaired gradient is expected to predict."""


def searches_for(search: Search, batch: PerInput, delta: Tensor) -> list[tuple[Tensor, Search]]:
    """Return the rows that need other repairs at `delta`, with a search that makes them.

    A row's diagnosis depends on that row alone. Rows run together where theirs are equal.
    """
    if not search.diagnosis.may_differ:
        return []
    points, indices = (batch.inputs + delta).contiguous(), batch.indices
    groups: dict[Hashable, tuple[Diagnosis, list[int]]] = {}
    for row in _ill_served(search, points, batch):
        own = _beside(search.diagnosis, search.diagnosed(points[row : row + 1], [indices[row]]))
        if own is not None:
            groups.setdefault(_identity(own, search, row), (own, []))[1].append(row)
    return [
        (torch.tensor(rows, device=points.device), search.repairing(own, points[rows[:1]]))
        for own, rows in groups.values()
    ]


def _ill_served(search: Search, points: Tensor, batch: PerInput) -> list[int]:
    clean, noisy, wanted = search.trial_at(points, batch.indices)
    repaired, widths = search.losses[0].repaired, Relaxation.even(points, 2)

    def run(images: Tensor) -> Trace:
        if repaired:
            return search.diagnosis.trace(clean.tracer, images, wanted, clean.seeds, widths)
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


def _identity(own: Diagnosis, search: Search, row: int) -> Hashable:
    if own.measured.outside.keys() - search.diagnosis.measured.outside.keys():
        return row
    flags = own.own_gradient_runs, own.own_gradient_leads, own.has_repairs, own.measured.irregular
    return own.blockers, flags, frozenset(own.measured.movements.items())

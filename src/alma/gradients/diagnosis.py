"""Decide whether a model's gradient can be trusted, and if not, where it dies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.gradients.layers import Layers
from alma.gradients.passes import repaired_trace
from alma.gradients.sites import Key, Relaxation, Sites
from alma.gradients.survey import Survey
from alma.gradients.trials import BLIND, Trial, attempt
from alma.model import Trace, Tracer, Wanted
from alma.results import Blocker

_SOUND = 0.7
"""A gradient that predicts this share of the output's change under noise needs no help."""


@dataclass(frozen=True)
class Diagnosis:
    blockers: tuple[Blocker, ...] = ()
    own_gradient_runs: bool = True
    """False where differentiating the untouched model raises an error."""
    own_gradient_leads: bool = True
    """Whether the untouched model's gradient is good enough to be the favourite."""
    movements: dict[Key, float] | None = None
    """How far noise moves each repaired place's input. None where there is nothing to repair."""
    has_curves: bool = False

    @property
    def blind(self) -> bool:
        """Whether something blocks the gradient that no repair gets through."""
        return any(not b.repaired for b in self.blockers if b.kind != "random")

    def without_repairs(self) -> "Diagnosis":
        blockers = tuple(replace(blocker, repaired=False) for blocker in self.blockers)
        return replace(self, blockers=blockers, movements=None)

    def trace(
        self,
        tracer: Tracer,
        images: Tensor,
        wanted: Wanted,
        seeds: Sequence[int],
        relaxation: Relaxation,
    ) -> Trace:
        sites = Sites(self.movements or {}, relaxation, self.has_curves)
        return repaired_trace(tracer, images, wanted, seeds, sites)


def diagnose(tracer: Tracer, reference: Trace, noisy: Tensor, wanted: Wanted) -> Diagnosis:
    """Compare the model's own gradient, and a repaired one, with what noise really does."""
    clean, seeds, survey = reference.input, range(len(noisy)), Survey()

    def surveyed(images: Tensor) -> Trace:
        with survey.following(tracer.model.module):
            repaired_trace(tracer, clean.clone().requires_grad_(), wanted, seeds, survey)
            survey.start_noisy_pass()
            return repaired_trace(tracer, images, wanted, seeds, survey)

    repaired = attempt(surveyed, clean, noisy, reference)
    found = {key: blocker for key, blocker in survey.candidates.items() if key in survey.reached}
    own = attempt(lambda images: tracer.trace(images, wanted, seeds), clean, noisy, reference)
    random = tuple(Blocker("random", name, "", "", True) for name in dict.fromkeys(tracer.draws))
    supplied = bool(tracer.model.hints.surrogates)
    sound = own is not None and not supplied and _is_sound(own, repaired, bool(found))
    blockers = () if sound else tuple(dict.fromkeys(found.values()))
    diagnosis = Diagnosis(
        blockers,
        own_gradient_runs=own is not None,
        own_gradient_leads=sound or (own is not None and own.flows and own.predicted > _SOUND),
        movements=survey.movements if repaired and not sound and (found or not own) else None,
        has_curves=any(blocker.kind == "saturated" for blocker in blockers),
    )
    best = own if sound else repaired

    def traced_at_best(images: Tensor, wanted: Wanted) -> Trace:
        if sound or repaired is None:
            return tracer.trace(images, wanted, seeds)
        return diagnosis.trace(
            tracer, images, wanted, seeds, Relaxation(images.new_ones(len(images)))
        )

    layers = Layers(tracer, clean, noisy, wanted.output, traced_at_best)
    works = best is not None and best.flows and (bool(found) or best.predicted >= BLIND)
    if works and wanted.watch:  # whatever lies past the watched place is of no concern
        return replace(diagnosis, blockers=blockers + random)
    place = layers.start_of_dead_branch() if works else layers.first_blind()
    if place is not None:
        blockers += (
            Blocker("unknown", "an operation that alma cannot see into", place, "", False),
        )
    return replace(diagnosis, blockers=blockers + random)


def _is_sound(own: Trial, repaired: Trial | None, suspects: bool) -> bool:
    if not suspects or repaired is None:
        return own.flows and own.predicted >= BLIND
    # A hand-written leaky ReLU compares, and a normalisation may detach: neither blocks anything.
    agreement = torch.cosine_similarity(
        own.gradient.flatten(), repaired.gradient.flatten(), 0, 1e-30
    )
    return own.predicted > _SOUND and bool(agreement > 0.97)

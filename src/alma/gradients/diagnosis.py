"""Decide whether a model's gradient can be trusted, and if not, where it dies."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from alma.gradients.blocker import Blocker
from alma.gradients.flow import is_irregular, with_steady_layers
from alma.gradients.layers import Layers
from alma.gradients.passes import repaired_trace
from alma.gradients.probes import examine_closed_places
from alma.gradients.repair import Watcher
from alma.gradients.sites import Key, Measured, Relaxation, Sites
from alma.gradients.survey import Survey
from alma.gradients.trials import BLIND, SOUND, Trial, attempt
from alma.model import Trace, Tracer, Wanted


@dataclass(frozen=True, eq=False)
class Diagnosis:
    blockers: tuple[Blocker, ...] = ()
    own_gradient_runs: bool = True
    """False where differentiating the untouched model raises an error."""
    own_gradient_leads: bool = True
    """Whether the untouched model's gradient is good enough for the search to prefer it."""
    own_gradient_flows: bool = True
    """Whether the untouched model's gradient is nonzero at the input."""
    has_repairs: bool = False
    measured: Measured = field(default_factory=Measured)
    repaired: frozenset[Key] = frozenset()
    may_differ: bool = False
    """Whether other inputs may need more repairs, or depend on them more."""

    @property
    def blind(self) -> bool:
        """Whether something blocks the gradient that no repair gets through."""
        return any(not b.repaired for b in self.blockers if b.kind not in ("random", "opaque"))

    @property
    def is_hidden(self) -> bool:
        """Whether a part cannot be seen into, and the gradient through it is guessed or absent."""
        return self.has("opaque") or (self.has("unknown") and not self.own_gradient_flows)

    def has(self, *kinds: str) -> bool:
        return any(blocker.kind in kinds for blocker in self.blockers)

    def without_repairs(self) -> "Diagnosis":
        blockers = tuple(replace(blocker, repaired=False) for blocker in self.blockers)
        return replace(self, blockers=blockers, has_repairs=False)

    def trace(
        self,
        tracer: Tracer,
        images: Tensor,
        wanted: Wanted,
        seeds: Sequence[int],
        relaxation: Relaxation,
        watcher: Watcher | None = None,
    ) -> Trace:
        sites = Sites(self.measured, relaxation, self.has("saturated"))
        return repaired_trace(tracer, images, wanted, seeds, sites, watcher)


def diagnose(
    tracer: Tracer, reference: Trace, noisy: Tensor, wanted: Wanted, seeds: Sequence[int] = ()
) -> Diagnosis:
    """Compare the model's own gradient, and a repaired one, with what noise really does."""
    clean, seeds = reference.input, seeds or range(len(noisy))
    survey = Survey(tracer.model.module)

    def clean_pass(sites: Sites) -> Trace:
        return repaired_trace(tracer, clean.clone().requires_grad_(), wanted, seeds, sites)

    def surveyed(images: Tensor) -> Trace:
        clean_pass(survey)
        survey.start_noisy_pass()
        return repaired_trace(tracer, images, wanted, seeds, survey)

    repaired = attempt(surveyed, clean, noisy, reference)
    # Testing whether batches take different paths costs passes, so skip it if nothing is suspect.
    suspect = repaired is None or survey.branches or survey.candidates or survey.closed
    if suspect and is_irregular(tracer, clean, wanted.output):
        survey = Survey(tracer.model.module, irregular=True)
        repaired = attempt(surveyed, clean, noisy, reference)
    closed = examine_closed_places(survey, clean_pass) if repaired else []
    found = {key: blocker for key, blocker in survey.candidates.items() if key in survey.reached}
    own = attempt(lambda images: tracer.trace(images, wanted, seeds), clean, noisy, reference)
    supplied = bool(tracer.model.hints.surrogates)
    misled = bool(found) and tracer.model.about.is_detector and _misses_the_error(own, repaired)
    sound = own is not None and not (supplied or misled) and _is_sound(own, repaired, bool(found))
    found = {} if sound else found
    misled = misled or any(blocker.kind == "misleading" for blocker in found.values())
    leads = sound or (own is not None and own.flows and own.serves_every_row and not misled)
    diagnosis = Diagnosis(
        tuple(dict.fromkeys(found.values())),
        own_gradient_runs=own is not None,
        own_gradient_leads=leads,
        own_gradient_flows=own is not None and own.flows,
        has_repairs=repaired is not None and not sound and bool(found or not own),
        measured=survey.measured,
        repaired=frozenset(found),
        may_differ=survey.branches or len(survey.candidates) > (0 if leads else len(found)),
    )
    # Report a step outside PyTorch even if the gradient is good without it: it may hide a switch.
    guessed = [b for key, b in survey.candidates.items() if b.kind == "opaque" and key not in found]
    unknown = _unknown(diagnosis, tracer, clean, noisy, wanted, own if sound else repaired)
    random = [Blocker("random", name, "", "", True) for name in tracer.draws]
    blockers = (*diagnosis.blockers, *unknown, *closed, *guessed, *random)
    return replace(diagnosis, blockers=tuple(dict.fromkeys(blockers)))


def _unknown(
    diagnosis: Diagnosis,
    tracer: Tracer,
    clean: Tensor,
    noisy: Tensor,
    wanted: Wanted,
    best: Trial | None,
) -> list[Blocker]:
    """Look for a blocker that no rule recognised, by testing the gradient at each layer."""
    if diagnosis.measured.irregular:
        tracer = with_steady_layers(tracer, wanted.output, clean, noisy)

    def traced_at_best(images: Tensor, wanted: Wanted) -> Trace:
        seeds, relaxation = range(len(images)), Relaxation.even(images)
        if diagnosis.has_repairs:
            return diagnosis.trace(tracer, images, wanted, seeds, relaxation)
        return tracer.trace(images, wanted, seeds)

    layers = Layers(tracer, clean, noisy, wanted.output, traced_at_best)
    works = (
        best is not None and best.flows and (bool(diagnosis.repaired) or best.predicted >= BLIND)
    )
    place = layers.start_of_dead_branch() if works else layers.first_blind()
    if place is None:
        return []
    return [Blocker("unknown", "an operation that alma cannot see into", place, "", False)]


def _is_sound(own: Trial, repaired: Trial | None, suspects: bool) -> bool:
    if not suspects or repaired is None:
        return own.flows and own.predicted >= BLIND
    # A hand-written leaky ReLU compares, and a normalisation may detach: neither blocks anything.
    return own.predicted > SOUND and _cosine(own.gradient, repaired.gradient) > 0.97


def _misses_the_error(own: Trial | None, repaired: Trial | None) -> bool:
    """A detector scores its output less its input, in which a path around the model cancels."""
    if own is None or repaired is None or own.change.shape != own.gradient.shape:
        return False
    return _cosine(own.gradient - own.change, repaired.gradient - own.change) < SOUND


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), 0, 1e-30))

"""Decide whether a model's gradient can be trusted, and if not, where it dies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.autoencoder import Trace, Tracer, Wanted
from alma.errors import AlmaError, is_out_of_memory
from alma.gradients.passes import repaired_trace
from alma.gradients.sites import Calibrated, Key, Relaxation
from alma.gradients.survey import Survey
from alma.results import Blocker
from alma.rows import generator_for
from alma.threat import Threat

# Shares of the output's true change under noise that a gradient predicts; 1 is perfect.
_BLIND = 0.05
_SOUND = 0.7


@dataclass(frozen=True)
class Diagnosis:
    blockers: tuple[Blocker, ...] = ()
    own_gradient_runs: bool = True
    """False where differentiating the untouched model raises an error."""
    own_gradient_leads: bool = True
    """Whether the untouched model's gradient is good enough to be the favourite."""
    movements: Mapping[Key, float] | None = None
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
        sites = Calibrated(self.movements or {}, relaxation, self.has_curves)
        return repaired_trace(tracer, images, wanted, seeds, sites)


@dataclass(frozen=True)
class _Trial:
    gradient: Tensor
    predicted: float
    """The share of the output's change under noise that the gradient accounts for."""


def diagnose(tracer: Tracer, sample: Tensor, threat: Threat) -> Diagnosis:
    """Compare the model's own gradient, and a repaired one, with what noise really does."""
    clean, seeds = sample.to(tracer.device), range(len(sample))
    wanted = Wanted(output=not tracer.encoder_only)
    noisy = clean + threat.around(clean).random(generator_for("diagnosis"))
    with torch.no_grad():
        reference = tracer.trace(clean, wanted, seeds)
    survey = Survey()

    def surveyed(images: Tensor) -> Trace:
        with survey.following(tracer.model.module):
            repaired_trace(tracer, clean.clone().requires_grad_(), wanted, seeds, survey)
            survey.start_noisy_pass()
            return repaired_trace(tracer, images, wanted, seeds, survey)

    repaired = _try(surveyed, clean, noisy, reference)
    found = {key: blocker for key, blocker in survey.candidates.items() if key in survey.reached}
    own = _try(lambda images: tracer.trace(images, wanted, seeds), clean, noisy, reference)
    random = tuple(Blocker("random", name, "", "", True) for name in dict.fromkeys(tracer.draws))
    supplied = bool(tracer.model._hint("surrogates"))
    if own is not None and not supplied and _is_sound(own, repaired, bool(found)):
        return Diagnosis(random)
    blockers = tuple(dict.fromkeys(found.values()))
    diagnosis = Diagnosis(
        blockers,
        own_gradient_runs=own is not None,
        own_gradient_leads=own is not None and bool(own.gradient.any()) and own.predicted > _SOUND,
        movements=survey.movements if repaired and (found or own is None) else None,
        has_curves=any(blocker.kind == "saturated" for blocker in blockers),
    )
    if not (repaired and repaired.gradient.any() and (found or repaired.predicted >= _BLIND)):
        blockers += (_locate(tracer, clean, noisy, wanted, diagnosis if repaired else None),)
    return replace(diagnosis, blockers=blockers + random)


def _is_sound(own: _Trial, repaired: _Trial | None, suspects: bool) -> bool:
    if not suspects or repaired is None:
        return bool(own.gradient.any()) and own.predicted >= _BLIND
    # A hand-written leaky ReLU compares, and a normalisation may detach: neither blocks anything.
    agreement = torch.cosine_similarity(
        own.gradient.flatten(), repaired.gradient.flatten(), 0, 1e-30
    )
    return own.predicted > _SOUND and bool(agreement > 0.97)


def _try(
    run: Callable[[Tensor], Trace], clean: Tensor, noisy: Tensor, reference: Trace
) -> _Trial | None:
    """Differentiate one pass along the change that noise caused. None if that raises."""
    images = noisy.clone().requires_grad_()
    try:
        pairs = list(zip(run(images).ends(), reference.ends(), strict=True))
        changes = [(now.detach() - before).nan_to_num(0, 0, 0) for now, before in pairs]
        energy = sum(float(change.square().sum()) for change in changes)
        if not energy:  # noise flipped nothing, so any direction will show whether a gradient flows
            draws = generator_for("direction")
            changes = [torch.randn(c.shape, generator=draws).to(c) for c in changes]
        along = torch.stack([(now * c).sum() for (now, _), c in zip(pairs, changes, strict=True)])
        gradient = input_gradient(along.sum(), images).nan_to_num(0, 0, 0)
    except Exception as error:
        if isinstance(error, AlmaError) or is_out_of_memory(error):
            raise
        return None
    return _Trial(
        gradient, float((gradient * (noisy - clean)).sum()) / energy if energy else _BLIND
    )


def input_gradient(loss: Tensor, images: Tensor) -> Tensor:
    """Return the gradient with respect to `images`, which is zero where the graph is cut."""
    if not loss.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(loss, images, allow_unused=True)
    return torch.zeros_like(images) if gradient is None else gradient


def _locate(
    tracer: Tracer, clean: Tensor, noisy: Tensor, wanted: Wanted, repaired: Diagnosis | None
) -> Blocker:
    """Name the first layer whose change the gradient, with any repairs, does not predict."""
    layers, seeds = tracer.layers(wanted.output), range(len(clean))
    wanted = replace(wanted, layers=bool(layers))
    with torch.no_grad():
        reference = tracer.trace(clean, wanted, seeds)

    def blind(depth: int) -> bool:
        def run(images: Tensor) -> Trace:
            if repaired is None:
                return Trace(tracer.trace(images, wanted, seeds).layers[depth])
            relaxation = Relaxation(clean.new_ones(len(clean)))
            return Trace(repaired.trace(tracer, images, wanted, seeds, relaxation).layers[depth])

        trial = _try(run, clean, noisy, Trace(reference.layers[depth]))
        return trial is None or not trial.gradient.any() or trial.predicted < _BLIND

    low, high = 0, len(layers)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if blind(middle) else (middle + 1, high)
    name = layers[low].name if low < len(layers) else ""
    return Blocker("unknown", "an operation that alma cannot see into", name, "", False)

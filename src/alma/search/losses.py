"""The losses that compete for a budget, chosen from the goal, the diagnosis and the settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.gradients import Diagnosis
from alma.model import Trace, Tracer, Wanted
from alma.paper.conditioning.layer_spectra import layer_spectra
from alma.paper.objectives.distances import DISTANCES
from alma.paper.objectives.layer_objectives import Objective, layer_weights
from alma.problem.goals.goal import Clean
from alma.problem.problem import Problem
from alma.rows import generator_for, row_norm
from alma.search.settings import Settings
from alma.search.steppers import OPTIMIZERS, Adam, Optimizer, SignSteps

ROUGH, UNKNOWN_STEADINESS, ALMOST_LINEAR = 0.3, 0.5, 0.7
"""Values of `Method.steadiness`: up to the first, a short climb says little about its start; the
second stands in where none was measured; above the third, a very short climb says enough."""
_WIDTHS = (1.0, 0.5, 2.0)
"""Factors on the surrogates' width. Which is best differs from model to model."""
_FOR_LAYERS = 100
"""The steps from which a universal search also races ALMA. With fewer, a mirrored start is the
better use of a second candidate."""


@dataclass(frozen=True)
class Loss:
    """A value to climb, how its gradient is taken, and how that is followed."""

    name: str
    value: Callable[[Trace, Clean], Tensor]
    wanted: Wanted
    repairs: Diagnosis | None = None
    optimizer: Callable[[float], Optimizer] = SignSteps
    averaged: bool = False
    """Whether each gradient is taken at a random point nearby."""


@dataclass(frozen=True)
class Method:
    """A loss, and how a climb from a new start begins."""

    loss: Loss
    width: float = 1.0
    """A factor on the surrogates' width."""
    relaxed: bool = False
    """Whether it starts on the surrogates' smooth values, and hardens to the exact ones."""
    opening: bool = False
    """Whether the first step climbs `mean_shift` in place of the loss."""
    steadiness: float = UNKNOWN_STEADINESS
    """The cosine between gradients a whole step apart."""

    @property
    def shortest_climb(self) -> int:
        """Return the steps after which one start can be told from a better one."""
        if self.loss.optimizer is not SignSteps or self.relaxed or self.steadiness <= ROUGH:
            return 50
        return 14

    @property
    def name(self) -> str:
        if not self.loss.repairs:
            return self.loss.name
        return f"{self.loss.name}, {'relaxed surrogates' if self.relaxed else 'surrogate gradient'}"


def mean_shift(attacked: Trace, clean: Clean) -> Tensor:
    """How far the output's channels move on average.

    The worst changes of an output often move all of it together, as a cast of colour does. A climb
    from noise settles on many local changes before it finds those.
    """
    change = attacked.output - clean.output
    return row_norm(change.flatten(min(2, change.ndim - 1)).mean(-1))


def methods_for(
    problem: Problem, diagnosis: Diagnosis, settings: Settings, sample: Tensor
) -> list[Method]:
    """Return the methods to try, with the one most likely to win first."""
    first, *others = _stepped(problem, settings, _losses(problem, diagnosis, settings, sample))
    if not diagnosis.has_repairs:
        return [Method(first), *map(Method, others)]
    repaired = replace(first, repairs=diagnosis)
    if diagnosis.own_gradient_leads:
        return [Method(first), Method(repaired, relaxed=True), *map(Method, others)]
    widths = (1.0,) if diagnosis.measured.irregular else _WIDTHS
    relaxed = [Method(repaired, width, relaxed=True) for width in widths]
    if not (diagnosis.blind and diagnosis.own_gradient_runs):
        others = [replace(loss, repairs=diagnosis) for loss in others]
    return [relaxed[0], *map(Method, others), *relaxed[1:], Method(repaired)]


def _stepped(problem: Problem, settings: Settings, losses: list[Loss]) -> list[Loss]:
    """Give each loss its optimizer.

    A goal that wants the output somewhere, and not just far away, may peak inside the region,
    where Adam settles and sign steps do not.
    """
    goal, adam = problem.goal, partial(Adam, rate=0.6, momentum=0.7)
    if settings.optimizer != "sign":
        return [replace(losses[0], optimizer=OPTIMIZERS[settings.optimizer])]
    if goal.rewards_distortion or settings.objective != "auto":
        return losses
    if goal.stops_at_threshold:
        return [replace(loss, optimizer=adam) for loss in losses]
    return [*losses, replace(losses[0], name=f"{losses[0].name}, Adam", optimizer=adam)]


def _losses(
    problem: Problem, diagnosis: Diagnosis, settings: Settings, sample: Tensor
) -> list[Loss]:
    tracer, goal, chosen = problem.tracer, problem.goal, settings.distance

    # Eq. 12 is almost uniform, and its decompositions can cost more than a whole search.
    def paper(name: str, distance: str = chosen, weighting: str = "uniform") -> Loss:
        named = replace(settings, objective=name, distance=distance, weighting=weighting)
        objective = objective_for(tracer, named, sample)
        wanted = replace(objective.wanted, latents=objective.wanted.latents or goal.wanted.latents)
        wanted = replace(wanted, watch=goal.wanted.watch)
        return Loss(name if distance == "l2" else f"{name} ({distance})", objective.root, wanted)

    if settings.objective != "auto":
        return [paper(settings.objective, chosen, settings.weighting)]
    direct = Loss(_end_of(goal.wanted), goal.loss, goal.wanted)
    if not goal.rewards_distortion:
        if tracer.encoder_only and goal.wanted.output:
            raise AlmaError(
                f"The goal {goal.name} needs the decoder's gradient. Leave out --encoder-only, "
                "and for a DiffAE add --option gradient=true."
            )
        return [direct]
    if tracer.encoder_only and goal.wanted.output:
        # Each is only a proxy for the goal, and which is best differs from model to model.
        proxies = [("alma", chosen), ("latent", "cosine"), ("alma", "cosine"), ("latent", chosen)]
        # The Wasserstein distance sorts every layer, which is slow. It has beaten the others only
        # on a model with several latents: see docs/replication.md.
        if len(tracer.layout.latents) > 1:
            proxies.insert(2, ("alma", "wasserstein"))
        return [paper(*proxy) for proxy in dict.fromkeys(proxies)]
    direct = direct if chosen == "l2" else paper("output")
    # The layers before an unrepaired blocker still have a gradient. They are of no use if the model
    # branches, since they may not run for every input.
    has_layers = tracer.layout.layers and not diagnosis.measured.irregular
    if diagnosis.blind and has_layers:
        inner = [paper("alma"), paper("latent")]
        # Twice, for a start and its mirror image.
        return [direct, direct, *inner] if diagnosis.own_gradient_flows else [*inner, direct]
    # On a deep model, a change that moves every layer can carry over better to other inputs.
    if settings.universal and goal.is_damage and has_layers and settings.budget >= _FOR_LAYERS:
        return [direct, paper("alma", "cosine")]
    return [direct]


def _end_of(wanted: Wanted) -> str:
    return "output" if wanted.output else "codes" if wanted.watch else "latent"


def objective_for(tracer: Tracer, settings: Settings, sample: Tensor) -> Objective:
    taps = tracer.layers(tracer.searched.output) if settings.objective == "alma" else ()
    kappas = [1.0] * len(taps)
    if taps and settings.weighting == "kappa":
        spectra = layer_spectra(tracer, taps, sample[:1], settings.estimator)
        kappas = [spectrum.kappa for spectrum in spectra]
    weights = layer_weights(kappas, settings.kappa_cap)
    if settings.weighting == "random":
        draws = torch.rand(len(taps), generator=generator_for(settings.seed, "weights"))
        weights = (draws / draws.sum()).tolist()
    return Objective(settings.objective, DISTANCES[settings.distance], weights, tracer.encoder_only)

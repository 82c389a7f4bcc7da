"""The losses that compete for a budget, chosen from the goal, the diagnosis and the settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.goals.goal import Clean
from alma.gradients import Diagnosis
from alma.model import Trace, Tracer, Wanted
from alma.model.integers import is_quantised
from alma.model.layer_spectra import layer_spectra
from alma.problem import Problem
from alma.rows import generator_for
from alma.search.distances import DISTANCES
from alma.search.objectives import Objective, layer_weights
from alma.search.settings import Settings
from alma.search.step_sizes import BRIEF, DIRECTED, NOISY, ROUGH, SMOOTH, StepSizes

HARD = 0.7
"""The share of a relaxed run after which its forward values are exact."""


@dataclass(frozen=True)
class Loss:
    """A value to climb, and how its gradient is taken. Results call its name the `method`."""

    name: str
    value: Callable[[Trace, Clean], Tensor]
    wanted: Wanted
    steps: StepSizes = ROUGH
    repaired: bool = False
    relaxed: bool = False
    """Whether a run starts on the surrogates' smooth values, and hardens to the exact ones."""
    is_proxy: bool = False
    """Whether it only stands in for a goal whose own gradient is out of reach."""
    widths: tuple[float, ...] = (1.0,)
    """Factors on the surrogates' width to try. Each input keeps its best."""

    def softness(self, done: float) -> float:
        return max(0.0, 1 - done / HARD) if self.relaxed else 0.0

    def hardened(self) -> "Loss":
        """Return only what matters to a refinement, whose values are exact."""
        return replace(self, name="", relaxed=False, widths=())


def narrowing(done: float) -> float:
    """Return the surrogates' width during a run, in multiples of the movement under noise."""
    return 3.5 * (1.0 / 3.5) ** done


def losses_for(
    problem: Problem, diagnosis: Diagnosis, settings: Settings, sample: Tensor, noisy: bool
) -> list[Loss]:
    """Return the losses to try, with the one most likely to win first."""
    first, *rest = _by_gradient(problem, diagnosis, settings, sample, noisy)
    if problem.goal.rewards_distortion or first.steps is DIRECTED or settings.objective != "auto":
        return [first, *rest]
    # Whether such a goal peaks at a corner or inside is not known, so both ways compete.
    return [first, replace(first, name=f"{first.name}, Adam", steps=DIRECTED, widths=(1.0,)), *rest]


def _by_gradient(
    problem: Problem, diagnosis: Diagnosis, settings: Settings, sample: Tensor, noisy: bool
) -> list[Loss]:
    # An integer model's values jump, but its gradient is that of a float copy.
    copied = is_quantised(problem.tracer.model.module) and not diagnosis.has_repairs
    steps = ROUGH if not (diagnosis.own_gradient_leads or copied) else NOISY if noisy else SMOOTH
    directed = problem.goal.stops_at_threshold and not problem.goal.rewards_distortion
    steps, rough = (DIRECTED, DIRECTED) if directed else (steps, ROUGH)
    own = [replace(loss, steps=steps) for loss in _own(problem, diagnosis, settings, sample)]
    if copied and diagnosis.blind:  # which loss the jumps disturb least differs between inputs
        return [replace(loss, is_proxy=True) for loss in own]
    if not diagnosis.has_repairs:
        return own
    exact = replace(own[0], name=f"{own[0].name}, surrogate gradient", steps=rough, repaired=True)
    relaxed = replace(exact, name=f"{own[0].name}, relaxed surrogates", relaxed=True)
    if diagnosis.own_gradient_leads:
        return [own[0], relaxed, *own[1:]]
    others = [replace(loss, repaired=not diagnosis.own_gradient_runs) for loss in own[1:]]
    if diagnosis.own_gradient_runs and not diagnosis.blind:
        others = [loss if loss.is_proxy else replace(loss, steps=BRIEF) for loss in others]
    widths = (1.0,) if diagnosis.measured.irregular else (1.0, 0.5, 2.0)
    return [replace(relaxed, widths=widths), exact, *others]


def _own(problem: Problem, diagnosis: Diagnosis, settings: Settings, sample: Tensor) -> list[Loss]:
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
    if tracer.encoder_only:
        # Each is only a proxy for the goal, and which is best differs from model to model.
        names = ("alma", "alma", "latent", "alma", "latent")
        proxies = zip(names, (chosen, "wasserstein", "cosine", "cosine", chosen), strict=True)
        return [replace(paper(*proxy), is_proxy=True) for proxy in dict.fromkeys(proxies)]
    direct = direct if chosen == "l2" else paper("output")
    if not tracer.layout.layers or diagnosis.measured.irregular:  # its layers come and go
        return [direct]
    return [paper("alma"), paper("latent"), direct] if diagnosis.blind else [direct, paper("alma")]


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

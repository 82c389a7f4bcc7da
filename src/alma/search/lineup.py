"""Choose the methods for a model from its diagnosis and the user's settings."""

from dataclasses import replace

import torch
from torch import Tensor

from alma.gradients import Diagnosis
from alma.model import Tracer
from alma.model.layer_spectra import layer_spectra
from alma.rows import generator_for
from alma.search.distances import DISTANCES
from alma.search.layer_weights import layer_weights
from alma.search.methods import NOISY, ROUGH, SMOOTH, Method
from alma.search.objectives import Objective
from alma.search.settings import Settings


def lineup(
    tracer: Tracer, diagnosis: Diagnosis, settings: Settings, sample: Tensor, noisy: bool
) -> list[Method]:
    """Return the methods to try, with the one most likely to win first."""
    objectives = _objectives(tracer, diagnosis, settings, sample)
    schedule = NOISY if noisy else SMOOTH
    if not diagnosis.own_gradient_leads:
        schedule = ROUGH
    own = [Method(name, objective, schedule) for name, objective in objectives]
    if diagnosis.movements is None:
        return own
    name, objective = objectives[0]
    repaired = [
        Method(f"{name}, relaxed surrogates", objective, ROUGH, True, True, (1.0, 0.5, 2.0)),
        Method(f"{name}, surrogate gradient", objective, ROUGH, repaired=True),
    ]
    if diagnosis.own_gradient_leads:
        return [own[0], replace(repaired[0], widths=(1.0,)), *own[1:]]
    return repaired + [replace(m, repaired=not diagnosis.own_gradient_runs) for m in own[1:]]


def _objectives(
    tracer: Tracer, diagnosis: Diagnosis, settings: Settings, sample: Tensor
) -> list[tuple[str, Objective]]:
    def named(name: str, distance: str, weighting: str) -> tuple[str, Objective]:
        weights = _weights(tracer, settings, weighting, sample) if name == "alma" else ()
        label = name if distance == "l2" else f"{name} ({distance})"
        return label, Objective(name, DISTANCES[distance], weights, tracer.encoder_only)

    if settings.objective != "auto":
        return [named(settings.objective, settings.distance, settings.weighting)]
    # Eq. 12 is almost uniform, and its decompositions can cost more than a whole search.
    names = [("output", settings.distance), ("alma", settings.distance)]
    if tracer.encoder_only:
        # Each is only a proxy for the damage, and which is best differs from model to model.
        proxies = [
            ("alma", settings.distance),
            ("alma", "wasserstein"),
            ("latent", "cosine"),
            ("alma", "cosine"),
            ("latent", settings.distance),
        ]
        names = list(dict.fromkeys(proxies))
    elif not tracer.layout.layers:
        names = names[:1]
    elif diagnosis.blind:
        names = [("alma", settings.distance), ("latent", settings.distance), names[0]]
    return [named(name, distance, "uniform") for name, distance in names]


def _weights(tracer: Tracer, settings: Settings, weighting: str, sample: Tensor) -> list[float]:
    taps = tracer.layers(not tracer.encoder_only)
    if weighting == "uniform":
        return layer_weights([1.0] * len(taps))
    if weighting == "random":
        draws = torch.rand(len(taps), generator=generator_for(settings.seed, "weights"))
        return (draws / draws.sum()).tolist()
    spectra = layer_spectra(tracer, taps, sample[:1].to(tracer.device), settings.estimator)
    return layer_weights([spectrum.kappa for spectrum in spectra], settings.kappa_cap)

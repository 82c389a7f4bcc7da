"""The paper's reasons for ALMA: an ill-conditioned decoder, and an encoder with no gradient."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

import alma
from alma.api.jobs import job_for
from alma.gradients.trials import input_gradient
from alma.search.losses import objective_for
from benchmarks.replication import material
from benchmarks.replication.cells import SEEDS, Cell

OBJECTIVES = ("output", "latent", "lma", "alma")
FACTORS = (1, 10, 100, 10_000, 1_000_000)
"""By how much σ_min is divided."""
SPECTRA = ("gradual", "abrupt")
EPS, PICTURES, STEPS = 0.07, 16, 50
STEP_SIZE = EPS / 4
"""The root mean square of a normalised step."""


def ill_conditioned(weight: Tensor, spectrum: str, factor: float) -> Tensor:
    """Keep σ_max and divide σ_min by `factor`. Those between fall by degrees, or all as far."""
    left, values, right = torch.linalg.svd(weight.double(), full_matrices=False)
    rank = torch.linspace(0, 1, len(values), dtype=values.dtype)
    powers = rank if spectrum == "gradual" else rank.ceil()
    return (left * (values / factor**powers)) @ right


def climbs(spectrum: str, factor: int, seed: int) -> dict:
    """Lemma 4.1: return κ, and each objective's damage with plain steps and with normalised ones.

    The plain rate makes the first step on the unchanged model as long as a normalised one. Double
    precision keeps the smallest singular values from being lost to rounding.
    """
    model = material.trained("beta-vae", "authors", seed).double()
    images = _pictures(seed).double()
    draws = torch.rand(images.shape, generator=torch.Generator().manual_seed(seed))
    start = (images + EPS * (2 * draws - 1)).clamp(0, 1)
    rates = {}
    for name in OBJECTIVES:
        with _slope(model, images, name) as slope:
            rates[name] = STEP_SIZE / _size(slope(start))
    model.fc3.weight.copy_(ill_conditioned(model.fc3.weight, spectrum, factor))
    found: dict = {"kappa": float(torch.linalg.cond(model.fc3.weight))}
    for name, stepping in itertools.product(OBJECTIVES, ("plain", "normalised")):
        point = start
        with _slope(model, images, name) as slope:
            for _ in range(STEPS):
                gradient = slope(point)
                rate = rates[name] if stepping == "plain" else STEP_SIZE / _size(gradient)
                point = (point + rate * gradient).clamp(images - EPS, images + EPS).clamp(0, 1)
        found[f"{stepping} {name}"] = material.measures(model, images, point)["damage"]
    return found


class Rounding(nn.Module):
    """Rounds to a grid that is fine enough to keep the picture. Its derivative is zero."""

    def forward(self, values: Tensor) -> Tensor:
        return (values * 256).round() / 256


def blocked(seed: int) -> dict[str, float]:
    """Theorem 5.1: return each objective's damage where the encoder's last features are rounded."""
    model = material.trained("beta-vae", "authors", seed)
    model.encoder.append(Rounding())
    images = _pictures(seed)
    found = {}
    for name in (*OBJECTIVES, "auto"):
        options = {"objective": name, "repairs": name == "auto", "steps": STEPS, "seed": seed}
        found[name] = alma.attack(model, images, EPS, **options).mean_damage
    return found


def cells() -> list[Cell]:
    cases = itertools.product(SPECTRA, FACTORS, SEEDS)
    return [Cell(climbs, case) for case in cases] + [Cell(blocked, (seed,)) for seed in SEEDS]


def _pictures(seed: int) -> Tensor:
    crops = material.photographs("test", material.ATTACKED_CROPS)
    return crops[seed :: len(crops) // PICTURES]


@contextmanager
def _slope(model: nn.Module, images: Tensor, name: str) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yield the function from a point to the gradient of one of the paper's objectives there."""
    job, seeds = job_for(model, images, EPS, {"objective": name}), range(len(images))
    with job.traced() as tracer:
        objective = objective_for(tracer, job.settings, images)
        clean = tracer.trace(images, objective.wanted, seeds)

        def at(point: Tensor) -> Tensor:
            point = point.clone().requires_grad_()
            value = objective(tracer.trace(point, objective.wanted, seeds), clean)
            return input_gradient(value.sum(), point)

        yield at


def _size(gradient: Tensor) -> Tensor:
    return gradient.square().mean((1, 2, 3), keepdim=True).sqrt()

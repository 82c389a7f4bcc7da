"""Every objective under alma's own search, at equal counted work."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import alma
from alma.auditing.attack_result import AttackResult
from benchmarks.replication import material
from benchmarks.replication.cells import SEEDS, Cell
from benchmarks.work import counted

MODES = ("per-picture", "universal")
DISTANCES = ("l2", "cosine", "wasserstein")
WHOLE = ("output l2", "authors-output l2", "lma l2", "alma l2", "alma cosine", "auto l2")
ENCODER = (*(f"{name} {d}" for name in ("latent", "alma") for d in DISTANCES), "auto l2")
CONTENDERS = ("output l2", "alma cosine")
MORE_FITTED = 12
_TOLERANCE, _TRIES = 0.03, 4


@dataclass(frozen=True)
class Subject:
    title: str
    model: str
    eps: float
    work: int
    """Forward and backward passes through the whole model, for each picture."""
    pictures: int
    fitted: int = 0
    """The pictures that a universal δ is fitted to. It is scored on as many others."""
    side: int = material.SIDE
    wasserstein: tuple[str, ...] = MODES
    """The modes that also run the Wasserstein distance, whose sorts are slow on wide layers."""

    @property
    def modes(self) -> tuple[str, ...]:
        return MODES if self.fitted else MODES[:1]

    def methods(self, mode: str) -> list[tuple[str, str]]:
        whole = [("whole", method) for method in WHOLE if self.has_gradient]
        sorts = mode in self.wasserstein
        return whole + [("encoder", m) for m in ENCODER if sorts or "wasserstein" not in m]

    @property
    def has_gradient(self) -> bool:
        """Whether an attack can differentiate the decoder, which in a DiffAE is a sampler."""
        return self.model != "diffae"

    def load(self, seed: int) -> nn.Module:
        if self.model in material.VAES:
            return material.trained(self.model, "authors", seed)
        if self.model in ("nvae", "diffae"):
            return material.trained(self.model, "standard", 0)
        return material.published(self.model)


SUBJECTS = {
    "sd-vae": Subject("SD VAE", "sd-vae-ft-mse", 8 / 255, 24, 2, 4, 24, MODES[:1]),
    "taef2": Subject("TAEF2", "taef2", 8 / 255, 40, 4, 10, wasserstein=MODES[:1]),
    "taef2-long": Subject("TAEF2, longer", "taef2", 8 / 255, 200, 2, wasserstein=()),
    # The paper's largest budgets. Its 0.33 for DiffAE is in [-1, 1] units.
    "beta-vae": Subject("β-VAE", "beta-vae", 0.07, 40, 16, 32),
    "tc-vae": Subject("TC-VAE", "tc-vae", 0.07, 40, 16, 32),
    "nvae": Subject("NVAE", "nvae", 0.05, 40, 4, 8),
    "diffae": Subject("DiffAE", "diffae", 0.165, 40, 4, 8),
}


def attack(name: str, mode: str, part: str, method: str, seed: int) -> dict[str, float]:
    """The seed picks the pictures, the search's draws and, for a small VAE, the model."""
    subject, universal = SUBJECTS[name], mode == "universal"
    model = subject.load(seed)
    images = _pictures(subject, 2 * subject.fitted if universal else subject.pictures, seed)
    steps = subject.work
    if part == "encoder" and subject.has_gradient:
        steps = _steps_for(name, mode, method).result()
    options = _options(part, method) | {"universal": universal, "seed": seed, "steps": steps}
    result, work = _counted_attack(model, images, subject.eps, options)
    scored = result.held_out
    found = material.measures(model, images[scored], result.adversarial[scored])
    return found | {
        "work": work * (2 if universal else 1),
        "steps": steps,
    }


def more_fitted(method: str, seed: int) -> dict[str, float]:
    """Repeat SD VAE's universal attack with more pictures, and score the fitted ones too."""
    subject = SUBJECTS["sd-vae"]
    model, images = subject.load(seed), _pictures(subject, 2 * MORE_FITTED, seed)
    options = _options("whole", method) | {"universal": True, "seed": seed, "steps": subject.work}
    result, _ = _counted_attack(model, images, subject.eps, options)
    sides = {"held out": result.held_out, "fitted": ~result.held_out}
    return {name: float(result.damage[rows].mean()) for name, rows in sides.items()}


def encoder_steps(name: str, mode: str, method: str) -> int:
    """Return the steps through the encoder that count as much as the whole model's attack."""
    subject, universal = SUBJECTS[name], mode == "universal"
    model = subject.load(0)
    images = material.photographs("test", material.ATTACKED_CROPS, subject.side)[
        : 2 if universal else 1
    ]

    def work(part: str, method: str, steps: int) -> float:
        options = _options(part, method) | {"universal": universal, "steps": steps}
        return _counted_attack(model, images, subject.eps, options)[1]

    allowed, steps = work("whole", "output l2", subject.work), 2 * subject.work
    for _ in range(_TRIES):
        ratio = allowed / work("encoder", method, steps)
        steps = round(steps * ratio)
        if abs(ratio - 1) < _TOLERANCE:
            break
    return steps


def calibrations() -> list[Cell]:
    return [
        _steps_for(name, mode, method)
        for name, subject in SUBJECTS.items()
        for mode in subject.modes
        for method in ("latent l2", "auto l2")
        if subject.has_gradient
    ]


def cells() -> list[Cell]:
    return [
        Cell(attack, (name, mode, *method, seed))
        for seed in SEEDS
        for name, subject in SUBJECTS.items()
        for mode in subject.modes
        for method in subject.methods(mode)
    ] + [Cell(more_fitted, (method, seed)) for seed in SEEDS for method in CONTENDERS]


def _pictures(subject: Subject, count: int, seed: int) -> Tensor:
    order = torch.randperm(material.ATTACKED_CROPS, generator=torch.Generator().manual_seed(seed))
    return material.photographs("test", material.ATTACKED_CROPS, subject.side)[order[:count]]


def _steps_for(name: str, mode: str, method: str) -> Cell:
    """The paper's objectives all make the same passes. The default judges more candidates."""
    return Cell(encoder_steps, (name, mode, method if method == "auto l2" else "latent l2"))


def _options(part: str, method: str) -> dict:
    objective, distance = method.split()
    options = {"distance": distance, "encoder_only": part == "encoder", "precision": "float32"}
    if objective == "authors-output":
        return options | {"goal": _authors_output}
    return options | {"objective": objective}


def _authors_output(model: nn.Module, attacked: Tensor, clean: Tensor) -> Tensor:
    return (model(attacked) - attacked).flatten(1).norm(dim=1)


def _counted_attack(
    model: nn.Module, images: Tensor, eps: float, options: dict
) -> tuple[AttackResult, float]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that short searches may not have converged
        return counted(model, images, lambda: alma.attack(model, images, eps, **options))

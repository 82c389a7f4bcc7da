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
_CROPS = 240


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

    @property
    def modes(self) -> tuple[str, ...]:
        return MODES if self.fitted else MODES[:1]

    @property
    def methods(self) -> list[tuple[str, str]]:
        """A DiffAE's decoder is a diffusion, with no gradient."""
        whole = [("whole", method) for method in WHOLE if self.model != "diffae"]
        return whole + [("encoder", method) for method in ENCODER]

    def load(self, seed: int) -> nn.Module:
        if self.model in material.VAES:
            return material.trained(self.model, "authors", seed)
        if self.model in ("nvae", "diffae"):
            return material.trained(self.model, "standard", 0)
        return material.published(self.model)


SUBJECTS = {
    "sd-vae": Subject("SD VAE", "sd-vae-ft-mse", 8 / 255, 24, 2, 4, side=24),
    "taef2": Subject("TAEF2", "taef2", 8 / 255, 40, 4, 10),
    "taef2-long": Subject("TAEF2, longer", "taef2", 8 / 255, 200, 2),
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
    count = 2 * subject.fitted if universal else subject.pictures
    order = torch.randperm(_CROPS, generator=torch.Generator().manual_seed(seed))
    images = material.photographs("test", _CROPS, subject.side)[order[:count]]
    share = Cell(encoder_share, (name,)).result() if part == "encoder" else 1
    options = _options(part, method) | {"universal": universal, "seed": seed}
    options |= {"steps": round(subject.work / share)}
    result, work = _counted_attack(model, images, subject.eps, options)
    scored = result.held_out
    found = material.measures(model, images[scored], result.adversarial[scored])
    return found | {
        "work": work * (2 if universal else 1),
        "steps": options["steps"],
        "noise_damage": float(result.noise_damage[scored].mean()),
    }


def encoder_share(name: str) -> float:
    """Return the counted work of one more step through the encoder, with the whole model's as 1."""
    subject = SUBJECTS[name]
    if not any(part == "whole" for part, _ in subject.methods):
        return 1
    model, images = subject.load(0), material.photographs("test", _CROPS, subject.side)[:1]
    options, steps = _options("encoder", "latent l2"), subject.work
    short, long = (
        _counted_attack(model, images, subject.eps, options | {"steps": count})[1]
        for count in (steps, 2 * steps)
    )
    return (long - short) / steps


def shares() -> list[Cell]:
    return [Cell(encoder_share, (name,)) for name in SUBJECTS]


def cells() -> list[Cell]:
    return [
        Cell(attack, (name, mode, *method, seed))
        for seed in SEEDS
        for name, subject in SUBJECTS.items()
        for mode in subject.modes
        for method in subject.methods
    ]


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

"""The study's photographs, and its models: those that it trains, and the published ones."""

from functools import cache

import torch
from torch import Tensor, nn

from alma.data import DataOptions, open_samples
from alma.paper.zoo.trained_folder import read_folder
from alma.paper.zoo.zoo_training import Recipe, train
from benchmarks.replication.cells import FOLDER, SEEDS, Cell
from benchmarks.subjects import FromHub, load_taef2
from benchmarks.timing import SHARED

VAES = ("beta-vae", "tc-vae")
LOSSES = ("standard", "authors")
SIDE = 32
TRAINING_CROPS, TRAINING_STEPS = 20_000, 1500
ATTACKED_CROPS = 240
"""The test crops from which each seed picks the pictures that it attacks."""


@cache
def photographs(split: str, count: int, side: int = SIDE) -> Tensor:
    """Return crops of the photographs to "train" on, or of others to "test" on."""
    crops = open_samples(SHARED / "photos" / split, DataOptions(size=side, crops=count))
    return torch.cat(list(crops.chunks()))


def training(family: str, loss: str, seed: int) -> float:
    """Train a model, and return its mean error on the test photographs."""
    # The authors' batch and latent, which between them decide how little their KL term counts.
    sizes = {"batch_size": 64, "latent": 256} if family in VAES else {"batch_size": 16}
    recipe = Recipe(family, steps=TRAINING_STEPS, seed=seed, loss=loss, **sizes)
    train(photographs("train", TRAINING_CROPS), recipe, FOLDER / f"models/{family}_{loss}_{seed}")
    images = photographs("test", 120)
    return float(distance(trained(family, loss, seed)(images), images))


def cells() -> list[Cell]:
    larger = [Cell(training, (family, "standard", 0)) for family in ("nvae", "diffae")]
    return larger + [Cell(training, (f, loss, s)) for f in VAES for loss in LOSSES for s in SEEDS]


def trained(family: str, loss: str, seed: int) -> nn.Module:
    return _frozen(read_folder(FOLDER / f"models/{family}_{loss}_{seed}"))


@cache
def published(name: str) -> nn.Module:
    return _frozen(load_taef2() if name == "taef2" else FromHub(f"stabilityai/{name}"))


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean over pictures of their L2 distance."""
    return (first - second).flatten(1).norm(dim=1).mean()


def measures(model: nn.Module, clean: Tensor, attacked: Tensor) -> dict[str, float]:
    """Return the damage of Eq. 2, and the error that the authors report in its place."""
    with torch.no_grad():
        output = model(attacked)
        found = {"damage": distance(output, model(clean)), "error": distance(output, attacked)}
    return {name: float(value) for name, value in found.items()}


def _frozen(model: nn.Module) -> nn.Module:
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)

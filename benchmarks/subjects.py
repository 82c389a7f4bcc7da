"""The models that are timed, each with its inputs and its budget."""

import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

import alma
from alma import demo
from benchmarks import unseen
from benchmarks.timing import DEVICE, SHARED


@dataclass
class Subject:
    name: str
    model: nn.Module
    inputs: Tensor
    eps: float
    raw: bool = False
    """Whether the inputs are unbounded numbers, and not values in [0, 1]."""
    tuned: bool = False
    """Whether the search's settings were chosen with this model in view."""

    def __post_init__(self) -> None:
        self.model = self.model.eval().requires_grad_(False).to(DEVICE)
        self.inputs = self.inputs.to(DEVICE)

    def attack(self, **options) -> Tensor:
        model = alma.Autoencoder(self.model, value_range=None) if self.raw else self.model
        return alma.attack(model, self.inputs, self.eps, **options).adversarial

    def damage(self, attacked: Tensor) -> float:
        moved = self.model(attacked) - self.model(self.inputs)
        return float(moved.flatten(1).norm(dim=1).mean())


def has_shared(folder: str) -> bool:
    if not (SHARED / folder).exists():
        print(f"Left out: {folder}, which is not in ALMA_SHARED.")
    return (SHARED / folder).exists()


def has_package(name: str) -> bool:
    if not find_spec(name):
        print(f"Left out: what needs {name}, which is not installed.")
    return bool(find_spec(name))


def never_tuned_on(name: str) -> Subject:
    return Subject(name, unseen.trained(name), unseen.inputs(name), 8 / 255)


class FromHub(nn.Module):
    """A diffusers VAE that decodes the posterior's mean, and takes and returns values in [0, 1]."""

    def __init__(self, name: str) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        self.vae = AutoencoderKL.from_pretrained(name)

    def forward(self, images: Tensor) -> Tensor:
        return (self.vae(2 * images - 1).sample + 1) / 2


def photographs(count: int, side: int) -> Tensor:
    """Return crops of the demo's audited photographs, each shrunk from four times the side."""
    return nn.functional.avg_pool2d(unseen.crops(count, 4 * side), 4)


def from_hub(name: str, tuned: bool) -> Subject:
    return Subject(name, FromHub(f"stabilityai/{name}"), photographs(3, 32), 8 / 255, tuned=tuned)


def load_taef2() -> nn.Module:
    return runpy.run_path(str(SHARED / "real/models.py"))["taef2"]()


def taef2() -> Subject:
    return Subject("taef2", load_taef2(), photographs(8, 48), 8 / 255, tuned=True)


def racers(names: tuple[str, ...]) -> Iterator[Subject]:
    """Yield the named models, or else all that can be had."""
    makers = {name: partial(never_tuned_on, name) for name in ("transformer", "recurrent")}
    if has_shared("real"):
        makers["taef2"] = taef2
    if has_package("diffusers"):
        makers["sdxl-vae"] = partial(from_hub, "sdxl-vae", tuned=False)
        makers["sd-vae-ft-mse"] = partial(from_hub, "sd-vae-ft-mse", tuned=True)
    return (makers[name]() for name in names or makers)


def detector(published: bool) -> Subject:
    """Return the plant's dense detector or the demo's, with its readings repeated to 4,000 rows."""
    model, files = demo.detector(), (demo.READINGS, demo.COLUMNS)
    if published:
        model = runpy.run_path(str(SHARED / "plant/detector.py"))["detector"]()
        files = SHARED / "plant/normal.csv", SHARED / "plant/columns.csv"
    readings, columns = (
        np.genfromtxt(file, delimiter=",", names=True, dtype=None, encoding="utf-8")
        for file in files
    )
    values = np.stack([readings[name] for name in columns["column"]], 1)
    rows = torch.from_numpy((values - columns["mean"]) / columns["std"]).float()
    name = f"{'the plant' if published else 'the demo'}'s dense detector, 4,000 rows"
    return Subject(name, model, rows[torch.arange(4000) % len(rows)], 0.05, raw=True)


class TopK(nn.Module):
    """A sparse autoencoder that keeps 16 of 2,048 features. Its dictionary is random."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(256, 2048), nn.Linear(2048, 256, bias=False)
        self.encoder.weight.data = nn.functional.normalize(torch.randn(2048, 256))
        self.decoder.weight.data = self.encoder.weight.data.T.contiguous()

    def forward(self, rows: Tensor) -> Tensor:
        features = self.encoder(rows)
        values, places = features.topk(16)
        return self.decoder(torch.zeros_like(features).scatter(1, places, values.relu()))


def sparse_autoencoder() -> Subject:
    torch.manual_seed(0)
    model = TopK().requires_grad_(False)
    rows = model.decoder(torch.rand(512, 2048) * (torch.rand(512, 2048) < 16 / 2048))
    return Subject("a top-k sparse autoencoder, 512 rows", model, rows, 0.02, raw=True)

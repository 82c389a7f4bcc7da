"""Helpers that several test files use."""

import csv
import json
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from alma.report.note_sentences import sentence

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "tests" / "models.py"


def shared(relative):
    """Return a path in the shared material, or skip the test where that is absent."""
    path = ROOT / os.environ.get("ALMA_SHARED", "../shared") / relative
    if not path.exists():
        pytest.skip(f"{relative} is absent: set ALMA_SHARED to the folder of shared material")
    return path.resolve()


def damage_of(model, images, adversarial):
    """Eq. 2, worked out without alma."""
    with torch.no_grad():
        return (model(adversarial) - model(images)).flatten(1).norm(dim=1)


def save_pictures(images, folder, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        pixels = (image * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()
        Image.fromarray(pixels).save(folder / (names[number] if names else f"{number:03}.png"))
    return folder


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def table_of(folder, name="images.csv"):
    with (folder / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def damages_in(folder):
    return torch.tensor([float(row["damage"]) for row in table_of(folder)])


class Wrapped(nn.Module):
    """A model whose `forward` is `function(inner, images)`."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, images):
        return self.function(self.inner, images)


def notes_of(samples):
    return [sentence(note) for note in samples.notes]

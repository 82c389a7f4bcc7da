"""Fitting a model of the zoo to images, in a run that can be killed and resumed."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.progress import Progress, silent
from alma.zoo.base import ZooModel, spell
from alma.zoo.families import build, find_architecture
from alma.zoo.folders import CONFIG_FILE, read_description, read_folder, write_folder
from alma.zoo.seeding import derived_seed, seeded
from alma.zoo.training_state import TrainingState, discard_state, require_same_run

WARM_UP = 0.03
"""The share of training over which the learning rate rises to its peak."""


@dataclass(frozen=True)
class Recipe:
    """All that decides the outcome of training, besides the images. None means the default."""

    family: str
    architecture: str = "small"
    steps: int = 2000
    batch_size: int = 32
    learning_rate: float | None = None
    latent: int | None = None
    beta: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        find_architecture(self.family, self.architecture)
        if self.steps < 1 or self.batch_size < 1:
            raise AlmaError(
                f"Training cannot take {self.steps} steps of {self.batch_size} images. "
                "Give 1 or more of each."
            )
        if self.family == "tc-vae" and self.batch_size < 2:
            raise AlmaError("A TC-VAE compares the images of a batch. Use batches of 2 or more.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise AlmaError(f"The learning rate cannot be {self.learning_rate}. Try 0.001.")

    def rate_at(self, step: int) -> float:
        """Return the learning rate: a linear rise, and a cosine decay to zero."""
        peak = self.learning_rate or find_architecture(self.family, self.architecture).learning_rate
        rise = min(1.0, (step + 1) / (WARM_UP * self.steps))
        return peak * rise * (1 + math.cos(math.pi * step / self.steps)) / 2


def train(
    images: Tensor,
    recipe: Recipe,
    folder: Path,
    *,
    device: torch.device | str = "cpu",
    command: str = "",
    progress: Progress = silent,
) -> ZooModel:
    """Train on N×C×H×W images (uint8, or float in [0, 1]) and write the model to `folder`.

    The same call continues an interrupted run, and merely reads a finished one. The model comes
    back on `device`, in evaluation mode.
    """
    _check_images(images)
    run = {"recipe": asdict(recipe), "data": _fingerprint(images)}
    if (folder / CONFIG_FILE).exists():
        require_same_run(read_description(folder), run, folder)
        model = read_folder(folder).to(device)
    else:
        model = _initial_model(images, recipe).to(device)
        state = TrainingState(folder, run, model)
        state.restore()
        _fit(model, state, images, recipe, progress)
        write_folder(folder, model, {**run, "command": command, "losses": _summary(state.losses)})
    discard_state(folder)
    progress(1.0)
    return model.eval()


def _initial_model(images: Tensor, recipe: Recipe) -> ZooModel:
    shape = tuple(images.shape[1:])
    with seeded(derived_seed(recipe.seed, "weights")):
        model = build(
            recipe.family, recipe.architecture, shape, latent=recipe.latent, beta=recipe.beta
        )
    model.training_set_size = len(images)
    return model


def _fit(
    model: ZooModel, state: TrainingState, images: Tensor, recipe: Recipe, progress: Progress
) -> None:
    device = next(model.parameters()).device
    first = len(state.losses)
    batches = _batch_indices(len(images), recipe, first)
    for step in range(first, recipe.steps):
        progress(step / recipe.steps)
        # Channels-last makes the narrow convolutions of the small models a good deal faster.
        batch = _as_pixels(images[next(batches)].to(device, memory_format=torch.channels_last))
        with seeded(derived_seed(recipe.seed, "noise", step), device), torch.enable_grad():
            loss = model.training_loss(batch, step / recipe.steps)
            loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), model.gradient_limit)
        if not (loss + norm).isfinite():
            # The remedy is another recipe, which a state left here would make us refuse.
            discard_state(state.path.parent)
            raise AlmaError(
                f"The loss or its gradient stopped being finite at step {step + 1}. "
                "Train again with a lower learning rate."
            )
        state.optimizer.param_groups[0]["lr"] = recipe.rate_at(step)
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.losses.append(loss.item())
        state.save_if_due()


def _batch_indices(images: int, recipe: Recipe, first_step: int) -> Iterator[Tensor]:
    """Yield equal batches from shuffled passes over the images, starting at any step."""
    size = min(recipe.batch_size, images)
    per_pass = images // size
    first_pass, skipped = divmod(first_step, per_pass)
    for number in count(first_pass):
        generator = torch.Generator().manual_seed(derived_seed(recipe.seed, "order", number))
        yield from torch.randperm(images, generator=generator).split(size)[skipped:per_pass]
        skipped = 0


def _as_pixels(batch: Tensor) -> Tensor:
    return batch / 255 if batch.dtype == torch.uint8 else batch.detach().float()


def _check_images(images: Tensor) -> None:
    if images.ndim != 4 or images.numel() == 0:
        raise AlmaError(
            f"Training needs images, and got data of shape {spell(tuple(images.shape))}. "
            "Give one or more, as count×channels×height×width."
        )
    if images.dtype == torch.uint8:
        return
    if not images.is_floating_point():
        raise AlmaError(f"The images are {images.dtype}. Give uint8, or floats in [0, 1].")
    low, high = images.min().item(), images.max().item()
    if not 0 <= low <= high <= 1:
        raise AlmaError(f"The images range from {low:g} to {high:g}. Scale them to [0, 1].")


def _fingerprint(images: Tensor) -> dict[str, Any]:
    digest = hashlib.sha256()
    for piece in images.split(256):
        digest.update(_as_pixels(piece.cpu()).numpy().tobytes())
    return {"shape": list(images.shape), "sha256": digest.hexdigest()}


def _summary(losses: list[float]) -> dict[str, float]:
    window = max(1, len(losses) // 20)
    return {"first": losses[0], "final": fmean(losses[-window:])}

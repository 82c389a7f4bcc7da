"""Fitting a model of the zoo to images, in a run that can be killed and resumed."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from alma.auditing.store.run_store import Claim, RunStore
from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.paper.zoo.base import ZooModel
from alma.paper.zoo.families import FAMILIES, build, find_architecture
from alma.paper.zoo.trained_folder import (
    CONFIG_FILE,
    STATE_FILE,
    WEIGHTS_FILE,
    read_folder,
    write_folder,
)
from alma.paper.zoo.training_state import TrainingState
from alma.progress import Progress, silent

WARM_UP = 0.03
"""The share of training over which the learning rate rises to its peak."""


@dataclass(frozen=True)
class Recipe:
    """All that decides the outcome of training, besides the images. None means the default."""

    family: Annotated[str, ", ".join(FAMILIES) + "."] = "beta-vae"
    architecture: Annotated[str, "small, or paper for the published one."] = "small"
    steps: Annotated[int, "Training steps."] = 2000
    batch_size: Annotated[int, "Pictures per step."] = 32
    learning_rate: Annotated[float | None, "The peak rate, if not the family's."] = None
    latent: Annotated[int | None, "The latent's width, if not the family's."] = None
    beta: Annotated[float | None, "The regulariser's weight, if not the family's."] = None
    seed: int = 0
    loss: Annotated[str, "standard, or authors for that of the ALMA authors' VAEs."] = "standard"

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

    def build(self, shape: Sequence[int]) -> ZooModel:
        sizes = self.family, self.architecture, tuple(shape)
        return build(*sizes, latent=self.latent, beta=self.beta, loss=self.loss)

    def rate_at(self, step: int) -> float:
        """Return the learning rate: a linear rise, and a cosine decay to zero."""
        peak = self.learning_rate or find_architecture(self.family, self.architecture)[1]
        rise = min(1.0, (step + 1) / (WARM_UP * self.steps))
        return peak * rise * (1 + math.cos(math.pi * step / self.steps)) / 2


def train(
    images: Tensor,
    recipe: Recipe,
    folder: Path,
    *,
    device: torch.device | str = "cpu",
    command: str = "",
    overwrite: bool = False,
    digest: str = "",
    inputs: Sequence[Path] = (),
    progress: Progress = silent,
) -> ZooModel:
    """Train on N×C×H×W images (uint8, or float in [0, 1]) and write the model to `folder`.

    The same call continues an interrupted run, and merely reads a finished one. The model comes
    back on `device`, in evaluation mode. `digest` identifies the `inputs` that were read.
    """
    data, store = _fingerprint(images), RunStore(folder)
    run = {"kind": "train", "identity": {"data": digest or data["sha256"], **asdict(recipe)}}
    defaults = {field.name: field.default for field in fields(Recipe)}
    with store.claimed(run, Claim(overwrite, inputs, defaults=defaults)):
        if store.has(CONFIG_FILE) and store.has(WEIGHTS_FILE):
            model = read_folder(folder).to(device)
        else:
            with seeded(derived_seed(recipe.seed, "weights")):
                model = recipe.build(images.shape[1:]).to(device)
            model.training_set_size = len(images)
            state = TrainingState(store, model)
            state.restore()
            _fit(model, state, images, recipe, progress)
            history = {"recipe": recipe, "data": data, "command": command}
            write_folder(store, model, history | {"losses": _summary(state.losses)})
        store.remove(STATE_FILE)
    progress(1.0)
    return model.eval()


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
            state.store.remove(*state.store.written())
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


def derived_seed(*parts: int | str) -> int:
    """Not `derive_seed`, since a stored run must carry on with the draws that it began with."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def _fingerprint(images: Tensor) -> dict[str, Any]:
    digest = hashlib.sha256()
    for piece in images.split(256):
        digest.update(_as_pixels(piece.cpu()).numpy().tobytes())
    return {"shape": list(images.shape), "sha256": digest.hexdigest()}


def _summary(losses: list[float]) -> dict[str, float]:
    window = max(1, len(losses) // 20)
    return {"first": losses[0], "final": fmean(losses[-window:])}

"""Everything that a training run must remember to carry on after being killed."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.store.files import UNFINISHED, read_tensors, write_tensors
from alma.zoo.checkpoints import entries_under, fill
from alma.zoo.folders import FORMAT, STATE_FILE

SAVE_EVERY_SECONDS = 5.0


class TrainingState:
    """Weights, optimiser moments and the loss of each step so far, kept in one file.

    No generator state is needed: each step's batch and noise follow from the seed and its number.
    """

    def __init__(self, folder: Path, run: Mapping[str, Any], model: nn.Module) -> None:
        self.path = folder / STATE_FILE
        self.run = run
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        self.losses: list[float] = []
        self.next_save = time.monotonic() + SAVE_EVERY_SECONDS

    def save(self) -> None:
        started = time.monotonic()
        header = json.dumps({"format": FORMAT, **self.run}).encode()
        tensors = {
            "header": torch.tensor(list(header), dtype=torch.uint8),
            "losses": torch.tensor(self.losses, dtype=torch.float64),
        }
        tensors |= {f"model.{name}": value for name, value in self.model.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        write_tensors(self.path, tensors)
        # A large model takes seconds to write; that must stay a small share of the run.
        now = time.monotonic()
        self.next_save = now + SAVE_EVERY_SECONDS * max(1.0, 4 * (now - started))

    def save_if_due(self) -> None:
        if time.monotonic() >= self.next_save:
            self.save()

    def restore(self) -> None:
        """Continue from the file, if there is one."""
        if not self.path.exists():
            return
        tensors = read_tensors(self.path)
        require_same_run(self._header(tensors), self.run, self.path.parent)
        fill(self.model, entries_under("model.", tensors), self.path)
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in entries_under("optimizer.", tensors).items():
            index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = value.clone()
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        self.losses = tensors["losses"].tolist()

    def _header(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        try:
            header = json.loads(bytes(tensors["header"].tolist()))
            if header["format"] == FORMAT:
                return header
        except (KeyError, TypeError, ValueError):
            pass
        raise AlmaError(
            f"{self.path} is not a training state of this release. Delete it to start afresh."
        )


def discard_state(folder: Path) -> None:
    for name in (STATE_FILE, STATE_FILE + UNFINISHED):
        (folder / name).unlink(missing_ok=True)


def require_same_run(stored: Mapping[str, Any], run: Mapping[str, Any], folder: Path) -> None:
    recipe = stored.get("recipe") or {}
    differences = [
        f"{name} {recipe.get(name)}, not {value}"
        for name, value in run["recipe"].items()
        if recipe.get(name) != value
    ]
    if stored.get("data") != run["data"]:
        differences.append("other images")
    if differences:
        raise AlmaError(
            f"{folder} holds a different training run ({'; '.join(differences)}). "
            "Repeat that run's command, or train into another folder."
        )

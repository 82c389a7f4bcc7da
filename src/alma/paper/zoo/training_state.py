"""Everything that a training run must remember to carry on after being killed."""

import time

import torch
from torch import Tensor, nn

from alma.auditing.store.run_store import RunStore
from alma.model.weights.checkpoints import entries_under, fill
from alma.paper.zoo.trained_folder import STATE_FILE
from alma.tensor_files import read_tensors, write_tensors

SAVE_EVERY_SECONDS = 5.0


class TrainingState:
    """Weights, optimiser moments and the loss of each step so far, kept in one file.

    No generator state is needed: each step's batch and noise follow from the seed and its number.
    """

    def __init__(self, store: RunStore, model: nn.Module) -> None:
        self.store, self.path, self.model = store, store.output(STATE_FILE), model
        self.optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        self.losses: list[float] = []
        self.next_save = time.monotonic() + SAVE_EVERY_SECONDS

    def save(self) -> None:
        started = time.monotonic()
        tensors = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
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
        fill(self.model, entries_under("model.", tensors), self.path)
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in entries_under("optimizer.", tensors).items():
            index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = value.clone()
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        self.losses = tensors["losses"].tolist()

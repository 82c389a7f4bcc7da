"""Train some weights, against fresh attacks or against given perturbations."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from alma.data import Samples
from alma.defence.attacker import Attacker, seeds_for
from alma.defence.plan import Plan
from alma.defence.serving import pictures_of, random_crop
from alma.defence.training_loss import TrainingLoss
from alma.errors import AlmaError
from alma.problem.goals.goal import Clean
from alma.progress import Progress
from alma.rows import derive_seed, generator_for
from alma.search.workers import Workers
from alma.tensor_files import read_tensors, write_tensors

_FILTER_RATE = 3e-3
_TUNING_RATE = 1e-2
"""The learning rate for tuning, as a share of each tensor's RMS weight, since layers differ widely
in scale."""
_SECONDS_BETWEEN_SAVES = 5
_WIDE_SIDE = 128
"""Of the one larger crop in each step, whose clean cost is about that of a served picture."""


def batch_size(samples: Samples) -> int:
    """Return 16, or more of short rows and fewer of large pictures."""
    each = samples.values_each
    return max(2, min(16, 2**17 // each), min(256, 2**13 // each))


@dataclass
class Trainer:
    """Each worker draws batches of its own from `rows`, and all follow the mean gradient."""

    attacker: Attacker
    objective: TrainingLoss
    samples: Samples
    rows: Sequence[int]
    plan: Plan
    given: Tensor | None
    """Universal perturbations to train against, in place of fresh attacks."""
    workers: Workers

    def __post_init__(self) -> None:
        self.trained = [
            weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            for weight in self.attacker.weights
        ]
        """The weights in full precision, in which no small step is rounded away."""
        rate = self.plan.learning_rate or (_TUNING_RATE if self.plan.tunes else _FILTER_RATE)
        sizes = _typical_sizes(self.trained) if self.plan.tunes else [1.0] * len(self.trained)
        self._rates = [rate * size for size in sizes]
        groups = [{"params": [weight]} for weight in self.trained]
        self._optimizer, self._step = torch.optim.Adam(groups, betas=(0.9, 0.99)), 0

    def run(self, state_file: Path | None, progress: Progress) -> None:
        if state_file is not None and state_file.exists():
            self._restore(state_file)
        due = time.monotonic() + _SECONDS_BETWEEN_SAVES
        while self._step < self.plan.length:
            self._take_step()
            self._step += 1
            progress(self._step / self.plan.length)
            if state_file and self.workers.leads and (started := time.monotonic()) > due:
                self._save(state_file)
                # A large model is saved more seldom, so that saving takes little of the time.
                due = started + _SECONDS_BETWEEN_SAVES * max(1, 4 * (time.monotonic() - started))

    def _take_step(self) -> None:
        for weight, trained in zip(self.attacker.weights, self.trained, strict=True):
            weight.data.copy_(trained)
        gradients = self._gradients()
        for trained, gradient in zip(self.trained, gradients, strict=True):
            own = torch.zeros_like(trained) if gradient is None else gradient.to(trained)
            trained.grad = self.workers.sum(own) / self.workers.count
        if not torch.nn.utils.clip_grad_norm_(self.trained, 1.0).isfinite():
            raise AlmaError(
                f"The model gave NaN or infinity at step {self._step + 1} of training. "
                "Audit it first, to see for which inputs."
            )
        done = self._step / self.plan.length
        share = min(1, (self._step + 1) / 30) * (1 + math.cos(math.pi * done)) / 2
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = share * rate
        self._optimizer.step()

    def _gradients(self) -> list[Tensor | None]:
        attacker, costs = self.attacker, self.objective.costs
        seed = derive_seed(self.plan.seed, self._step, self.workers.rank)
        draws, size = generator_for(seed, "rows"), self.plan.train_batch or batch_size(self.samples)
        rows = [self.rows[i] for i in torch.randint(len(self.rows), (size,), generator=draws)]
        clean = self.samples.take(rows).to(attacker.problem.tracer.device)
        if self.given is None:
            attacked = clean + attacker.attack(clean, rows, seed)
        else:
            picked = torch.randint(len(self.given), (size,), generator=draws)
            attacked = attacker.problem.threat.apply(clean, rows, self.given[picked])
        before = costs.before.clean(clean, rows, seeds_for(seed, size), costs.wanted)
        wanted, (width, softness) = costs.wanted, attacker.relaxation(self._step / self.plan.length)
        with attacker.learning():
            exact = start = attacker.clean_pass(clean, rows, seed, wanted, width)
            if softness:
                start = attacker.clean_pass(clean, rows, seed, wanted, width, softness)
            end = attacker.attacked_pass(attacked, start, wanted, width, softness)
            pairs = [(before, exact), *self._on_a_wide_crop(rows[0], seed, width)]
            return attacker.gradients(self.objective(pairs, start, end))

    def _on_a_wide_crop(self, row: int, seed: int, width: float) -> list[tuple[Clean, Clean]]:
        """Small crops are mostly border, and give a normalisation other statistics."""
        served, costs = self.samples.served, self.objective.costs
        if served is None or self.objective.imitates:
            return []
        sides = [min(side, _WIDE_SIDE) for side in served.shape[1:]]
        if min(sides) <= min(self.samples.shape[1:]):
            return []
        picture = random_crop(served.take(pictures_of(self.samples, [row])), sides, seed, "wide")
        picture = picture.to(self.attacker.problem.tracer.device)
        with torch.no_grad():
            before = costs.before.clean(picture, [row], seeds_for(seed, 1), costs.wanted)
        return [(before, self.attacker.clean_pass(picture, [row], seed, costs.wanted, width))]

    def _save(self, path: Path) -> None:
        counters = torch.tensor([self._step, *self.objective.log_prices], dtype=torch.float64)
        tensors = {"progress": counters}
        for number, weight in enumerate(self.trained):
            own = {"weight": weight, **self._optimizer.state[weight]}
            tensors |= {f"{number}.{name}": value for name, value in own.items()}
        write_tensors(path, tensors, {"format": "1"})

    def _restore(self, path: Path) -> None:
        tensors = read_tensors(path)
        step, *self.objective.log_prices = tensors.pop("progress").tolist()
        self._step = int(step)
        for key, value in tensors.items():
            number, name = key.split(".")
            weight = self.trained[int(number)]
            if name == "weight":
                weight.copy_(value)
            else:
                moment = value if name == "step" else torch.empty_like(weight).copy_(value)
                self._optimizer.state[weight][name] = moment


def _typical_sizes(weights: Sequence[Tensor]) -> list[float]:
    sizes = torch.stack([weight.square().mean().sqrt().cpu().nan_to_num() for weight in weights])
    # The floor lets a bias that starts at zero move.
    return sizes.clamp(min=float(sizes.median()) / 10).tolist()

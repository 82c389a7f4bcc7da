"""Train the filters, against fresh attacks or against given perturbations."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from alma.data import Samples
from alma.defence.filters import Filtered
from alma.defence.plan import Plan
from alma.errors import AlmaError
from alma.gradients import Relaxation
from alma.model import Trace, Tracer
from alma.progress import Progress
from alma.rows import derive_seed, generator_for, row_sum
from alma.search.losses import narrowing
from alma.search.optimizers import SignSteps
from alma.search.search import Search
from alma.store import files

BATCH = 16
ATTACK_STEPS = 3
_PEAK_RATE = 3e-3
_AIM = 0.7
"""The share of the allowed PSNR drop that training uses. The rest is for unseen images."""
_SECONDS_BETWEEN_SAVES = 5
_DECIBELS = 10 / math.log(10)


@dataclass
class Trainer:
    """`base` is the undefended model, and `search` is aimed at the defended one."""

    base: Tracer
    search: Search
    filtered: Filtered
    samples: Samples
    plan: Plan
    given: Tensor | None
    """Universal perturbations to train against, in place of fresh attacks."""

    def __post_init__(self) -> None:
        self._weights = list(self.filtered.filters.parameters())
        self._optimizer = torch.optim.Adam(self._weights, betas=(0.9, 0.99))
        self._wanted = self.base.searched
        self._step = 0
        # The log of the price of one decibel of clean quality, in the attack's log-damage.
        self._log_price = math.log(0.2)

    def run(self, state_file: Path | None, progress: Progress) -> None:
        if state_file is not None and state_file.exists():
            self._restore(state_file)
        saved = time.monotonic()
        while self._step < self.plan.steps:
            self._take_step()
            self._step += 1
            progress(self._step / self.plan.steps)
            if state_file is not None and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                self._save(state_file)
                saved = time.monotonic()

    def _take_step(self) -> None:
        draws = generator_for(self.plan.seed, "defence", self._step)
        size = max(2, min(BATCH, 2**17 // self.samples.values_each))
        rows = torch.randint(len(self.samples), (size,), generator=draws).tolist()
        clean = self.samples.take(rows).to(self.base.device)
        seeds = [derive_seed(self.plan.seed, self._step, row) for row in range(size)]
        attacked = self._attacked(clean, rows, draws)
        with torch.no_grad():
            undefended = _joined(self.base.trace(clean, self._wanted, seeds))
        with self._learning():
            both = _joined(self._trace(torch.cat([clean, attacked]), seeds + seeds))
            loss = self._loss(clean.flatten(1), undefended, *both.chunk(2))
            self._optimizer.zero_grad()
            if loss.requires_grad:
                loss.backward()
        if not (loss + torch.nn.utils.clip_grad_norm_(self._weights, 1.0)).isfinite():
            raise AlmaError(
                f"The model gave NaN or infinity at step {self._step + 1} of training. "
                "Audit it first, to see for which inputs."
            )
        done = self._step / self.plan.steps
        rate = _PEAK_RATE * min(1, (self._step + 1) / 30) * (1 + math.cos(math.pi * done)) / 2
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()

    def _attacked(self, clean: Tensor, rows: Sequence[int], draws: torch.Generator) -> Tensor:
        threat = self.search.problem.threat
        if self.given is not None:
            picked = torch.randint(len(self.given), (len(clean),), generator=draws)
            return threat.apply(clean, rows, self.given[picked])
        seed, loss = derive_seed(self.plan.seed, self._step), self.search.losses[0]
        batch = replace(self.search.batch(clean, rows), seed=seed)
        region, optimizer = batch.region, SignSteps(power=1, gains=(3, 6))
        delta = region.at_full_budget(torch.randn(clean.shape, generator=draws))
        for step in range(ATTACK_STEPS):
            done = step / ATTACK_STEPS
            widths = clean.new_full((len(clean),), narrowing(done))
            _, gradient = batch.slope(delta, loss, Relaxation(widths, loss.softness(done)), True)
            delta = region.project(
                optimizer.step(region, delta, gradient.nan_to_num(0, 0, 0), done)
            )
        return clean + delta

    def _trace(self, images: Tensor, seeds: Sequence[int]) -> Trace:
        search = self.search
        images = search.execution.arrange(images)
        if not search.losses[0].repaired:
            return search.problem.tracer.trace(images, self._wanted, seeds)
        relaxation = Relaxation(images.new_full((len(images),), narrowing(0.5)))
        return search.diagnosis.trace(
            search.problem.tracer, images.requires_grad_(), self._wanted, seeds, relaxation
        )

    def _loss(self, images: Tensor, undefended: Tensor, clean: Tensor, attacked: Tensor) -> Tensor:
        if self.given is not None or not self._wanted.output:
            # Both passes should give what the undefended model makes of the clean input.
            return _squares(attacked, undefended).mean() + _squares(clean, undefended).mean()
        before, after = _squares(undefended, images), _squares(clean, images)
        drop = _DECIBELS * torch.maximum(
            (after / before).log().mean(), (after.sum() / before.sum()).log()
        )
        excess = float(drop.detach()) - _AIM * self.plan.max_psnr_drop
        self._log_price += 0.05 * max(-1.0, min(excess, 1.0))
        self._log_price = max(-5.0, min(self._log_price, 5.0))
        return _squares(attacked, clean).sqrt().mean().log() + math.exp(self._log_price) * drop

    @contextmanager
    def _learning(self) -> Iterator[None]:
        """The attack wants every weight frozen; only here do the filters' take a gradient."""
        self.filtered.filters.requires_grad_(True)
        try:
            yield
        finally:
            self.filtered.filters.requires_grad_(False)

    def _save(self, path: Path) -> None:
        tensors = {"progress": torch.tensor([self._step, self._log_price], dtype=torch.float64)}
        for number, weight in enumerate(self._weights):
            own = {"weight": weight, **self._optimizer.state[weight]}
            tensors |= {f"{number}.{name}": value for name, value in own.items()}
        files.write_tensors(path, tensors, {"format": "1"})

    def _restore(self, path: Path) -> None:
        tensors = files.read_tensors(path)
        step, self._log_price = tensors.pop("progress").tolist()
        self._step = int(step)
        for key, value in tensors.items():
            number, name = key.split(".")
            weight = self._weights[int(number)]
            if name == "weight":
                weight.data.copy_(value)
            else:
                moment = value if name == "step" else torch.empty_like(weight).copy_(value)
                self._optimizer.state[weight][name] = moment


def _joined(trace: Trace) -> Tensor:
    return torch.cat([end.flatten(1) for end in trace.ends], dim=1)


def _squares(first: Tensor, second: Tensor) -> Tensor:
    return row_sum((first - second).square()) + 1e-12

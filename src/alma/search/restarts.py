"""Spend one budget of steps: short runs of every loss, then the rest on each input's best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.progress import Progress, part_of, silent
from alma.rows import generator_for, marked
from alma.search.batch import Batch
from alma.search.losses import HARD, Loss, narrowing
from alma.search.optimizers import Best, Optimizer, PowerSteps, climb
from alma.search.step_sizes import DIRECTED

_EXPLORING = 0.7
"""The share of the budget for runs from new starts. The rest refines their results."""
_REFINED_RUNS = 3
"""Short runs rank their starts only roughly, so the best few get some more steps."""
_CLEAR_WIN = 0.03
"""How far a loss must beat the first loss to take an input over. Less is luck of the start."""
_ITERATING = 0.7
"""The share of the refinement that carries a power iteration on. Sign steps take the rest."""
_SETTLED = 1e-4
"""An input whose gain grows by less than this share in a round is finished."""


class Run(NamedTuple):
    """For each row: the best point, its score, the loss's number and the surrogates' width."""

    delta: Tensor
    score: Tensor
    loss: Tensor
    width: Tensor


@dataclass
class Restarts:
    """The first loss is the likeliest to win. No row's search depends on another row."""

    batch: Batch
    losses: Sequence[Loss]
    budget: int
    seed: int
    progress: Progress
    spent: int = 0
    runs: list[Run] = field(default_factory=list)

    def single(self, optimizer: Optimizer, start: Tensor | None = None) -> Run:
        """Give the whole budget to one run of the first loss, or to carrying on from `start`."""
        if start is None:
            return self._run(0, self._start(), 1.0, optimizer, self.budget)
        return self._run(0, start, 1.0, optimizer, self.budget, refining=True)

    def best(self) -> Run:
        """Explore, then refine. A small budget has fewer and shorter runs, down to one."""
        if _EXPLORING * self.budget < 2 * self.losses[0].steps.shortest:
            return self.single(replace(self.losses[0].steps.fresh))
        self._try_each_loss()
        scores = torch.stack([run.score for run in self.runs])
        numbers = torch.stack([run.loss for run in self.runs])
        leading = torch.where(numbers == 0, scores + _CLEAR_WIN * scores.abs(), scores).argmax(
            0, keepdim=True
        )
        chosen, result = numbers.gather(0, leading)[0], self._ranked(0)
        done = self.spent / self.budget
        left = 1 - done
        chosen = chosen.new_tensor([*map(self._finishing, range(len(self.losses)))])[chosen]
        for number in chosen.unique().tolist():
            rows = marked(chosen == number)
            share = left * len(rows) / len(chosen)
            group = self._narrowed(rows, part_of(self.progress, done, share))
            result, done = _merged(result, rows, group._finish(number)), done + share
        return result

    def _try_each_loss(self) -> None:
        for number, loss in enumerate(self.losses):
            for width in loss.widths:
                self._explore(number, width)
            if number == 0:
                self._explore(number, self.runs[0].width, opposite=self.runs[0])

    def _explore(self, number: int, width: Tensor | float, opposite: Run | None = None) -> bool:
        """Add a run from a new point, or from the mirror image of one, if the budget allows."""
        steps, sizes = self._next_run(number), self.losses[number].steps
        if not steps:
            return False
        start = self._start() if opposite is None else self.batch.region.mirror(opposite.delta)
        self.runs.append(self._run(number, start, width, replace(sizes.fresh), steps - 1))
        return True

    def _next_run(self, number: int) -> int:
        """Return the steps of one more run from a new start, or 0 if there is no room for it."""
        sizes = self.losses[number].steps
        # Each stand-in for the goal is owed a run, and so is the first mirror image.
        owed = 2 + sum(loss.is_proxy for loss in self.losses[:-1])
        steps = min(max(int(_EXPLORING * self.budget / owed), sizes.shortest), sizes.longest)
        return 0 if self.runs and self.spent + steps > _EXPLORING * self.budget else steps

    def _finishing(self, number: int) -> int:
        """Return the first loss that would finish as this one does, so that they share a batch."""
        hardened = [loss.hardened() for loss in self.losses]
        return number if self._next_run(number) else hardened.index(hardened[number])

    def _finish(self, number: int) -> Run:
        """Spend what is left on one loss: restarts, then refinement."""
        while self._explore(number, self._ranked(0).width):
            self._explore(number, self.runs[-1].width, opposite=self.runs[-1])
        sizes, places = self.losses[number].steps, min(_REFINED_RUNS, len(self.runs))
        # Where many directions do nearly the same harm, one short iteration has not converged.
        iterates = isinstance(sizes.fresh, PowerSteps)
        onward = sizes.fresh if iterates else sizes.refine
        steps = (self.budget - self.spent) // (2 * places)
        if places > 1 and steps >= 5:  # the order may still change
            ranked = map(self._ranked, range(places))
            self.runs = [self._refined(number, run, steps, replace(onward)) for run in ranked]
        best, steps = self._ranked(0), int(_ITERATING * (self.budget - self.spent))
        if iterates and steps >= 4:  # fewer would leave the result before they could improve it
            best = self._refined(number, best, steps, replace(onward))
        return self._polished(number, best)

    def _polished(self, number: int, best: Run) -> Run:
        """Refine in rounds of shrinking steps, and drop the rows that have stopped gaining."""
        left = self.budget - self.spent
        rounds = 1 if self.batch.noisy else max(1, min(4, left // 16))
        rows = torch.arange(len(best.score), device=best.score.device)
        for finished in range(rounds if left > 1 else 0):
            group, before = self._narrowed(rows, silent), _rows_of(best, rows)
            optimizer = self.losses[number].steps.refine.scaled(0.6**finished)
            after = group._refined(number, before, left // rounds, optimizer)
            self._spend(left // rounds)
            best = _merged(best, rows, after)
            if finished:  # the first round's steps may just have been too long
                rows = rows[after.score > before.score + _SETTLED * before.score.abs()]
            if not len(rows):
                break
        return best

    def _refined(self, number: int, run: Run, steps: int, optimizer: Optimizer) -> Run:
        found = self._run(number, run.delta, run.width, optimizer, steps - 1, refining=True)
        best = Best(run.delta, run.score).keep(found.delta, found.score)
        return run._replace(delta=best.delta, score=best.score)

    def _run(
        self,
        number: int,
        start: Tensor,
        width: Tensor | float,
        optimizer: Optimizer,
        steps: int,
        refining: bool = False,
    ) -> Run:
        """Climb for `steps`. Scoring the last point counts as one more."""
        loss, batch = self.losses[number], self.batch
        widths = width * start.new_ones(len(start))

        def slope(delta: Tensor, done: float) -> tuple[Tensor | None, Tensor]:
            # A refinement takes up the end of a run, where the values are exact.
            stage = HARD + (1 - HARD) * done if refining else done
            self._spend(1)
            relaxation = Relaxation(widths * narrowing(stage), loss.softness(stage))
            return batch.slope(delta, loss, relaxation, coarse=not refining)

        best = climb(slope, batch.judge, batch.region, start, optimizer, steps)
        self._spend(1)
        return Run(best.delta, best.score, torch.full_like(widths, number).long(), widths)

    def _ranked(self, place: int) -> Run:
        """Return each row's best run (place 0), its second best (1), and so on."""
        stacked = Run(*map(torch.stack, zip(*self.runs, strict=True)))
        order = stacked.score.argsort(dim=0, descending=True, stable=True)[place]
        run = Run(*(part[order, torch.arange(len(order)).to(order)] for part in stacked))
        # Stacking loses the memory layout that the search runs in.
        return run._replace(delta=torch.empty_like(self.runs[0].delta).copy_(run.delta))

    def _narrowed(self, rows: Tensor, progress: Progress) -> "Restarts":
        """Return the rest of this search for some rows. `progress` covers that rest."""
        first, left = self.spent / self.budget, 1 - self.spent / self.budget
        whole = len(rows) == len(self.batch.region.low)
        return replace(
            self,
            batch=self.batch if whole else self.batch.select(rows),
            progress=lambda done: progress((done - first) / left if left > 0 else 1),
            runs=[_rows_of(run, rows) for run in self.runs],
        )

    def _start(self) -> Tensor:
        start = self.batch.region.random(generator_for(self.seed, "start", len(self.runs)))
        # A goal with a direction is best tried from near the clean input first.
        return start if self.runs or self.losses[0].steps is not DIRECTED else 0.01 * start

    def _spend(self, steps: int) -> None:
        self.spent += steps
        self.progress(min(1.0, self.spent / self.budget))


def _rows_of(run: Run, rows: Tensor) -> Run:
    return Run(*(part[rows] for part in run))


def _merged(run: Run, rows: Tensor, update: Run) -> Run:
    return Run(*(part.index_copy(0, rows, new) for part, new in zip(run, update, strict=True)))

"""Spend one budget of steps: short runs of every method, then the rest on each image's best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.progress import Progress, part_of, silent
from alma.rows import generator_for
from alma.search.landscape import Landscape
from alma.search.methods import HARD, Method, narrowing
from alma.search.optimizers import Annealing, Best, Rule, SignSteps, climb

_EXPLORING = 0.7
"""The share of the budget for runs from new starts. The rest refines their results."""
_FINALISTS = 3
_WORTH_MIRRORING = 16
_SHORTEST_LEG = 9
_CLEAR_WIN = 1.03
"""How far a method must beat the favourite to take an image over. Less is luck of the start."""
_SETTLED = 1.0001
"""An image whose damage grows by less than this in a round is finished."""


class Run(NamedTuple):
    """For each row: the best point, its score, the method's number and the surrogates' width."""

    delta: Tensor
    score: Tensor
    method: Tensor
    width: Tensor


@dataclass
class Tournament:
    """`methods[0]` is the favourite. No row's search depends on another row."""

    landscape: Landscape
    methods: Sequence[Method]
    budget: int
    seed: int
    progress: Progress
    spent: int = 0
    runs: list[Run] = field(default_factory=list)

    def single(self, rule: Rule, start: Tensor | None = None) -> Run:
        """Give the whole budget to one run of the favourite, or to carrying on from `start`."""
        if start is None:
            return self._run(0, self._start(), 1.0, rule, self.budget)
        return self._run(0, start, 1.0, rule, self.budget, refining=True)

    def sprint(self) -> Run:
        """Spend a small budget on a smooth model: half a run, its mirror image, and the better."""
        if self.budget < _WORTH_MIRRORING:
            return self.single(Annealing((0, 1 + 1 / self.budget)))
        first, second = round(0.4 * self.budget), round(0.3 * self.budget)
        self.runs = [self._run(0, self._start(), 1.0, Annealing((0, 0.6)), first)]
        mirrored = self.landscape.region.mirror(self.runs[0].delta)
        self.runs.append(self._run(0, mirrored, 1.0, Annealing((0.15, 0.6)), second))
        rest = self.budget - first - second
        self.runs.append(self._run(0, self._ranked(0).delta, 1.0, Annealing((0.65, 1.05)), rest))
        return self._ranked(0)

    def relay(self) -> Run:
        """Split a small budget between the methods. Each starts opposite the best point so far."""
        legs = [0, *range(len(self.methods))][: max(1, self.budget // _SHORTEST_LEG)]
        steps = self.budget // len(legs)
        end = 1 + 1 / steps
        self.runs = [self._run(0, self._start(), 1.0, Annealing((0, end)), steps)]
        for number in legs[1:]:
            mirrored = self.landscape.region.mirror(self._ranked(0).delta)
            self.runs.append(self._run(number, mirrored, 1.0, Annealing((0.15, end)), steps))
        return self._ranked(0)

    def play(self) -> Run:
        self._heats()
        scores = torch.stack([run.score for run in self.runs])
        entrants = torch.stack([run.method for run in self.runs])
        leading = torch.where(entrants == 0, scores * _CLEAR_WIN, scores).argmax(0, keepdim=True)
        champions, result = entrants.gather(0, leading)[0], self._ranked(0)
        done = self.spent / self.budget
        left = 1 - done
        for champion in champions.unique().tolist():
            rows = torch.nonzero(champions == champion)[:, 0]
            share = left * len(rows) / len(champions)
            group = self._narrowed(rows, part_of(self.progress, done, share))
            result, done = _merged(result, rows, group._finish(champion)), done + share
        return result

    def _heats(self) -> None:
        for number, method in enumerate(self.methods):
            plan = method.schedule
            for width in method.widths:
                if self._affords(plan.fresh_steps) or not self.runs:
                    self._enter(number, self._start(), width, plan.fresh[0], plan.fresh_steps)
            if number == 0:
                self._mirror(number, self.runs[0])

    def _finish(self, champion: int) -> Run:
        """Spend what is left on one method: restarts, then refinement."""
        plan = self.methods[champion].schedule
        while self._affords(plan.fresh_steps):
            rule = plan.fresh[(1 + len(self.runs) // 2) % len(plan.fresh)]
            self._enter(champion, self._start(), self._ranked(0).width, rule, plan.fresh_steps)
            self._mirror(champion, self.runs[-1])
        places = min(_FINALISTS, len(self.runs))
        steps = (self.budget - self.spent) // (2 * places)
        if places > 1 and steps >= 5:  # the order may still change
            self.runs = [self._refined(champion, self._ranked(p), steps, 1) for p in range(places)]
        return self._polished(champion, self._ranked(0))

    def _polished(self, champion: int, best: Run) -> Run:
        """Refine in rounds of shrinking steps, and drop the rows that have stopped gaining."""
        left = self.budget - self.spent
        rounds = 1 if self.landscape.noisy else max(1, min(4, left // 16))
        rows = torch.arange(len(best.score), device=best.score.device)
        for finished in range(rounds if left > 1 else 0):
            group, before = self._narrowed(rows, silent), _rows_of(best, rows)
            after = group._refined(champion, before, left // rounds, 0.6**finished)
            self._spend(left // rounds)
            best = _merged(best, rows, after)
            if finished:  # the first round's steps may just have been too long
                rows = rows[after.score > before.score * _SETTLED]
            if not len(rows):
                break
        return best

    def _refined(self, champion: int, run: Run, steps: int, scale: float) -> Run:
        rule = self.methods[champion].schedule.refine.scaled(scale)
        found = self._run(champion, run.delta, run.width, rule, steps - 1, refining=True)
        best = Best(run.delta, run.score).keep(found.delta, found.score)
        return run._replace(delta=best.delta, score=best.score)

    def _mirror(self, number: int, run: Run) -> None:
        plan = self.methods[number].schedule
        if self._affords(plan.mirror_steps):
            start = self.landscape.region.mirror(run.delta)
            self._enter(number, start, run.width, plan.mirror, plan.mirror_steps)

    def _enter(
        self, number: int, start: Tensor, width: Tensor | float, rule: SignSteps, steps: int
    ) -> None:
        self.runs.append(self._run(number, start, width, replace(rule), steps - 1))

    def _run(
        self,
        number: int,
        start: Tensor,
        width: Tensor | float,
        rule: Rule,
        steps: int,
        refining: bool = False,
    ) -> Run:
        """Climb for `steps`. Scoring the last point counts as one more."""
        method, landscape = self.methods[number], self.landscape
        widths = width * start.new_ones(len(start))

        def slope(delta: Tensor, done: float) -> tuple[Tensor | None, Tensor]:
            # A refinement takes up the end of a run, where the values are exact.
            stage = HARD + (1 - HARD) * done if refining else done
            self._spend(1)
            relaxation = Relaxation(widths * narrowing(stage), method.softness(stage))
            return landscape.slope(delta, method, relaxation, coarse=not refining)

        best = climb(slope, landscape.judge, landscape.region, start, rule, steps)
        self._spend(1)
        return Run(best.delta, best.score, torch.full_like(widths, number).long(), widths)

    def _ranked(self, place: int) -> Run:
        """Return each row's best run (place 0), its second best (1), and so on."""
        stacked = Run(*map(torch.stack, zip(*self.runs, strict=True)))
        order = stacked.score.argsort(dim=0, descending=True, stable=True)[place]
        run = Run(*(part[order, torch.arange(len(order)).to(order)] for part in stacked))
        # Stacking loses the memory layout that the search runs in.
        return run._replace(delta=torch.empty_like(self.runs[0].delta).copy_(run.delta))

    def _narrowed(self, rows: Tensor, progress: Progress) -> "Tournament":
        """Return the rest of this tournament for some rows. `progress` covers that rest."""
        first, left = self.spent / self.budget, 1 - self.spent / self.budget
        whole = len(rows) == len(self.landscape.region.low)
        return replace(
            self,
            landscape=self.landscape if whole else self.landscape.select(rows),
            progress=lambda done: progress((done - first) / left if left > 0 else 1),
            runs=[_rows_of(run, rows) for run in self.runs],
        )

    def _start(self) -> Tensor:
        return self.landscape.region.random(generator_for(self.seed, "start", len(self.runs)))

    def _affords(self, steps: int) -> bool:
        return self.spent + steps <= _EXPLORING * self.budget

    def _spend(self, steps: int) -> None:
        self.spent += steps
        self.progress(min(1.0, self.spent / self.budget))


def _rows_of(run: Run, rows: Tensor) -> Run:
    return Run(*(part[rows] for part in run))


def _merged(run: Run, rows: Tensor, update: Run) -> Run:
    return Run(*(part.index_copy(0, rows, new) for part, new in zip(run, update, strict=True)))

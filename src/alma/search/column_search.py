"""Pick each input's columns, where only a few may change."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.gradients import Relaxation
from alma.rows import generator_for, spread
from alma.search.batch import Batch
from alma.search.best import Best
from alma.search.climb import Climb
from alma.search.losses import Method

_TRIAL_STEPS = 16
"""The most steps for trying one set of columns. That is enough to rank the sets, and only the best
gets a full search."""
_MOST_ROUNDS = 5
"""Each round costs trials, so a large number of columns is picked several at a time."""
_HALVINGS = 6
"""Columns are dropped in stages, since the worth of each changes as others go."""


@dataclass
class ColumnSearch:
    """Chooses the columns both by pruning and by growing, since each misses what the other finds.

    Pruning starts from all columns, and so finds those that work only together. Growing adds the
    column that does most, and so finds those that a small change would not favour.
    """

    batch: Batch
    method: Method
    seed: int
    budget: int
    on_legal: Callable[[Best], None]
    """Is given each legal result at once, since the search may be stopped."""
    spent: int = 0

    def __post_init__(self) -> None:
        region = self.batch.region
        assert region.max_changed is not None
        self._count, self._steps = region.max_changed, min(_TRIAL_STEPS, max(self.budget // 24, 1))
        self._movable = region.by_column(region.box[1] - region.box[0]) > 0

    def best(self) -> Best:
        """Return the best legal point. Its columns are the ones to search on."""
        best = self._pruned(self._movable)
        grown = self._grown((self.budget - self.spent) // (2 if self._count > 1 else 1))
        best = best.keep(grown.delta, grown.gain)
        return self._exchanged(best) if self._count > 1 else best

    def _pruned(self, columns: Tensor) -> Best:
        region = self.batch.region
        total = columns[0].numel()
        delta = self._nudged(columns)
        for halving in range(_HALVINGS):
            delta = self._trial(columns, delta, legal=False).delta
            left = self._count * (total / self._count) ** (1 - (halving + 1) / _HALVINGS)
            moved = region.by_column(delta.square())
            # At a corner all columns have moved alike, and the gradient tells them apart.
            pull = region.by_column(delta * self._gradient(delta)).clamp(min=0)
            merit = _shares(pull) + _shares(moved)
            columns = region.leading(merit.where(columns, -1), round(left))
        return self._trial(columns, delta)

    def _grown(self, budget: int) -> Best:
        rounds = min(self._count, _MOST_ROUNDS)
        columns, delta = torch.zeros_like(self._movable), torch.zeros_like(self.batch.region.low)
        for done in range(rounds):
            more = (done + 1) * self._count // rounds - done * self._count // rounds
            best, columns = self._with_more(columns, delta, more, budget // rounds)
            delta = best.delta
        return best

    def _exchanged(self, best: Best) -> Best:
        """Give up some of the columns in turn, and look for better ones."""
        region, rounds = self.batch.region, min(self._count, _MOST_ROUNDS)
        for done in range(rounds):
            budget = (self.budget - self.spent) // (rounds - done)
            if budget <= self._steps:
                break
            moved, share = region.by_column(best.delta.square()), self._count // rounds
            dropped = region.leading(moved, (rounds - done) * share)
            if done < rounds - 1:
                dropped &= ~region.leading(moved, (rounds - done - 1) * share)
            columns = region.leading(moved) & ~dropped
            rivals = [self._with_more(columns, best.delta * columns, share, budget // 2)[0]]
            if budget // 2 > _HALVINGS * self._steps:  # their partners may have to go with them
                rivals.append(self._pruned(self._movable & ~dropped))
            for found in rivals:
                best = best.keep(found.delta, found.gain)
        return best

    def _with_more(
        self, columns: Tensor, delta: Tensor, more: int, budget: int
    ) -> tuple[Best, Tensor]:
        """Try the most promising groups of `more` columns, and return each row's best."""
        region, unused = self.batch.region, self._movable & ~columns
        gradient, (low, high) = self._gradient(delta + self._nudged(unused)), region.box
        promise = region.by_column(torch.maximum(gradient * low, gradient * high))
        groups = math.ceil(unused[0].numel() / more)
        best, chosen = Best.unjudged(delta), columns
        for _ in range(max(1, min(budget // (self._steps + 1), groups))):
            added = region.leading(promise.where(unused, -1), more)
            found = self._trial(columns | added, delta + self._nudged(added & ~columns))
            chosen = torch.where(spread(found.gain > best.gain, chosen), columns | added, chosen)
            best, unused = best.keep(found.delta, found.gain), unused & ~added
        return best, chosen

    def _trial(self, columns: Tensor, start: Tensor, legal: bool = True) -> Best:
        """Climb on some columns. A win counts only if they are few enough to be `legal`."""
        region, loss = self.batch.region.only(columns), self.method.loss
        batch = self.batch.within(region)
        batch.stops = batch.stops and legal
        self.spent += self._steps + 1
        start, widths = region.project(start), start.new_ones(len(start))
        climb = Climb(
            batch, loss, loss.optimizer(1), Best.unjudged(start), self._steps, widths, self.spent
        )
        found = climb.run()
        if legal:
            self.on_legal(found)
        return found

    def _gradient(self, delta: Tensor) -> Tensor:
        self.spent += 1
        point, relaxation = self.batch.region.project(delta), Relaxation.even(delta)
        return self.batch.slope(point, self.method.loss, relaxation, self.spent)[1].nan_to_num(
            0, 0, 0
        )

    def _nudged(self, columns: Tensor) -> Tensor:
        """Return a faint change, since a distance has no gradient where it is 0."""
        return 0.01 * self.batch.region.only(columns).random(generator_for(self.seed, "columns"))


def _shares(merit: Tensor) -> Tensor:
    return merit / spread(merit.flatten(1).amax(1) + 1e-30, merit)

"""Pick each input's members of its one-hot categories, and the change that goes with them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.problem.threats.feasible_region import FeasibleRegion
from alma.rows import marked
from alma.search.batch import Batch
from alma.search.best import Best, unfinished
from alma.search.climb import Climb
from alma.search.column_search import ColumnSearch
from alma.search.losses import Method
from alma.search.swap_screen import SwapScreen

_ROUNDS = 4
_FOR_SCREENING = 1 / 3
_TRIAL_STEPS, _WITH_COLUMNS = 16, 6
"""The most steps for trying one choice of members, and a factor on them under `max_changed`."""


@dataclass
class SwapSearch:
    """Screens many choices with the other columns held, and climbs from the most promising.

    A swap is too long a step for a gradient to judge. Where the choices are few, all are climbed.
    """

    batch: Batch
    method: Method
    seed: int
    budget: int
    on_legal: Callable[[Best], None]
    """Is given each result at once, since the search may be stopped."""

    def __post_init__(self) -> None:
        self._steps = min(_TRIAL_STEPS, max(self.budget // 64, 1))
        if self.batch.region.max_changed:
            self._steps *= _WITH_COLUMNS

    def best(self) -> Best:
        """Return the best legal point. Its members are the ones to search on."""
        batch, each_round = self.batch, self.budget / _ROUNDS
        tries = max(int(_FOR_SCREENING * each_round / batch.costs.judge), 1)
        trials = max(int((1 - _FOR_SCREENING) * each_round / (self._steps + 1)), 1)
        screen = SwapScreen(batch, tries)
        best, taken = self.with_swaps_of(torch.zeros_like(batch.region.low)), [screen.swaps.clean]
        for _ in range(_ROUNDS):
            best, shortlist = screen.run(best, trials, taken)
            self.on_legal(best)
            for choices, is_new in shortlist:
                rows = marked(is_new & unfinished(best, batch.stops))
                if len(rows):
                    best = self._improved(best, rows, choices[rows])
                taken.append(choices)
        return best

    def with_swaps_of(self, start: Tensor) -> Best:
        """Search only the other columns."""
        region, everyone = self.batch.region, torch.arange(len(start), device=start.device)
        assert isinstance(region, FeasibleRegion) and region.swaps is not None
        return self._improved(Best.unjudged(start), everyone, region.swaps.chosen(start))

    def _improved(self, best: Best, rows: Tensor, choices: Tensor) -> Best:
        batch = self.batch.select(rows)
        region = batch.region
        assert isinstance(region, FeasibleRegion) and region.swaps is not None
        held = region.holding(choices)
        if region.max_changed is None:
            best = best.keep_rows(rows, self._climbed(batch.within(held), best.delta[rows]))
        else:
            left = region.max_changed - region.swaps.swapped(choices).sum(1)
            for count in left.unique().tolist():
                places = marked(left == count)
                part = batch.within(replace(held, max_changed=count)).select(places)
                best = best.keep_rows(rows[places], self._with_columns(part, count))
        self.on_legal(best)
        return best

    def _with_columns(self, batch: Batch, count: int) -> Best:
        region = batch.region
        if count and region.can_move:
            return ColumnSearch(batch, self.method, self.seed, self._steps, lambda _: None).best()
        nothing = torch.zeros_like(region.low)
        return self._climbed(batch.within(region.only(nothing)), nothing)

    def _climbed(self, batch: Batch, start: Tensor) -> Best:
        region, loss = batch.region, self.method.loss
        steps, widths = self._steps * region.can_move, start.new_ones(len(start))
        begin = Best.unjudged(region.project(start))
        return Climb(batch, loss, loss.optimizer(1), begin, steps, widths, "swaps").run()

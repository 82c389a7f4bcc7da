"""The best of transfer, estimated gradients and random search, within a budget of queries."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError
from alma.problem.incident_problem import IncidentProblem
from alma.problem.problem import Problem
from alma.problem.threats.feasible_region import FeasibleRegion
from alma.rows import generator_for, marked, spread
from alma.search.batch import Batch, PerInput
from alma.search.best import Best, Leader, unfinished
from alma.search.climb import Climb
from alma.search.column_search import ColumnSearch
from alma.search.incidents.incident_batch import IncidentBatch
from alma.search.losses import Loss, Method
from alma.search.queries.asking import Asker, WindowAsker, asker_for
from alma.search.queries.linear_model import LinearModel, measured
from alma.search.race import Race
from alma.search.random_search import random_search
from alma.search.record import Record
from alma.search.search import Search
from alma.search.searcher import Found, Known, Searcher
from alma.search.settings import Settings
from alma.search.smallest import MOST_ROUNDS
from alma.search.steppers import Adam, SignSteps
from alma.search.swap_screen import SwapScreen
from alma.search.swap_search import SwapSearch

TRANSFER, ESTIMATED, RANDOM = "transfer", "estimated gradients", "random search"
_FOR_RANDOM_SEARCH = 0.1
"""The least share of the queries."""
SWAPS = "swaps of category"
_FOR_SWAPS, _SCREENS = 0.3, 3
"""The share of the queries for swaps, which are tried before, amid and after the other changes."""
_FOR_THE_DELAY, _FOR_A_ROUND, _AROUND_A_ROUND = 0.35, 200, 3
"""The share of an incident's queries for delaying its first alarm, the fewest for one round of
that, and those of a round that go to scoring."""
_PROBES = (1.0, 0.5, 0.25, 0.1)
"""Their sizes in turn, as shares of a full step. Large ones see past rounding and local peaks."""
_SHARES = (1.0, 0.5, 0.25, 0.1)
"""Of the way to the linear model's best point. The real model is asked about each."""
_BESIDE_THE_CELLS = 3 + len(_SHARES) + 2
"""The other queries of a round: three to measure, the shares, a second start and a restart."""
_MOST_CELLS, _MOST_SLOPES = 1024, 2**24
_CLIMB, _PICKING_COLUMNS = 20, 100
"""Steps on a linear model."""
_STALLED = 1e-3
"""A row that gains a smaller share in a round starts again elsewhere."""
_MOST_COLUMNS = 256


class QuerySearch(Searcher):
    """For `count` inputs of the `samples`."""

    def __init__(self, problem: Problem, settings: Settings, samples: Samples, count: int) -> None:
        super().__init__(problem, settings)
        if not settings.is_default_method:
            raise AlmaError(
                "A search by queries has no gradient and sees no layers. Leave out the options "
                "that choose an objective, a distance, an optimizer, repairs or the encoder."
            )
        self._transfer: Search | None = None
        if source := problem.tracer.transfer_from:
            # Past the threshold too, since the model itself may need more than its likeness does.
            goal, threat = copy.copy(problem.goal), replace(problem.threat, smallest=False)
            goal.stops_at_threshold, goal.enough = False, None
            own = replace(settings, queries=None)
            self._transfer = Search(
                replace(problem, tracer=source, goal=goal, threat=threat), own, samples, count
            )
        # What fitting the model, scoring and the report ask is a part of the budget.
        columns = min(samples.shape[-1], _MOST_COLUMNS) if len(samples.shape) < 3 else 0
        kept = 10 + columns + 100 / count + 4 * MOST_ROUNDS * problem.threat.smallest
        self._queries = settings.query_budget - min(kept, settings.query_budget / 4)
        if problem.threat.smallest:
            self._queries /= 2
        self._each_round, self.for_the_delay = self._queries / MOST_ROUNDS, 0.0
        if isinstance(problem, IncidentProblem) and not problem.goal.higher_is_worse:
            self.for_the_delay = _FOR_THE_DELAY * self._queries
            self._queries -= self.for_the_delay

    def in_rounds(self, queries: float, most: int) -> tuple["QuerySearch", int]:
        """Return a copy whose `carried_on` spends one of some equal shares, and their number."""
        rounds, other = min(max(int(queries / _FOR_A_ROUND), 1), most), copy.copy(self)
        other._each_round = max(queries / rounds - _AROUND_A_ROUND, 0)
        return other, rounds

    def run(self, batch: Batch, known: Known | None = None, budget: int | None = None) -> Found:
        budget, nothing = budget or self.settings.budget, torch.zeros_like(batch.region.low)
        if self.problem.threat.allows_nothing:
            return Found(nothing.contiguous(), ["none"] * len(nothing))
        leader, known = Leader(Best(nothing, batch.judge(nothing))), known or Known()
        self.race = Race(batch, leader)
        rows = _left(batch, leader)
        starts = {
            "a smaller eps": known.smaller,
            ESTIMATED: known.earlier,
            TRANSFER: self._transferred(batch, rows),
        }
        for name, start in starts.items():
            if start is not None and len(rows):
                legal = batch.region.legal(start)[rows]
                leader.offer(rows, Best(legal, batch.select(rows).judge(legal)), name)
        queries = self._queries * budget / self.settings.budget
        early = self._spend(batch, leader, queries)
        final = self._standing(leader.best.gain[rows])
        record = Record(len(rows), budget, self._standing(early[rows]), final, final, final)
        return Found(leader.best.delta.contiguous(), leader.methods, record)

    def carried_on(self, batch: Batch, start: Tensor, steps: int, width: float = 1.0) -> Found:
        start = batch.region.legal(start)
        leader = Leader(Best(start, batch.judge(start)))
        self._spend(batch, leader, self._each_round)
        return Found(leader.best.delta.contiguous(), [ESTIMATED] * len(start))

    def _transferred(self, batch: Batch, rows: Tensor) -> Tensor | None:
        if self._transfer is None or not len(rows):
            return None
        if not isinstance(batch, PerInput | IncidentBatch):
            return None
        search, part = copy.copy(self._transfer), batch.select(rows)
        source = search.problem.tracer
        with source.ledger.until(self.problem.tracer.ledger.deadline):
            found = search.run(search.batch(part.inputs.to(source.device), part.indices)).delta
        return torch.zeros_like(batch.region.low).index_copy_(0, rows, found.to(part.inputs))

    def _spend(self, batch: Batch, leader: Leader, queries: float) -> Tensor:
        """Improve on the leader, and return its gains after two thirds of the queries."""
        tries, screen = int(queries / (2 * batch.costs.judge)), None
        if isinstance(batch.region, FeasibleRegion) and batch.region.can_swap:
            for_swaps = int(_FOR_SWAPS * tries)
            screen, tries = SwapScreen(batch, max(for_swaps // _SCREENS, 1)), tries - for_swaps
        movable = (batch.region.box[1] > batch.region.box[0]).any(0).cpu()
        values = int(movable.sum())
        asker: Asker | None = None
        most = _most_cells(values, tries)
        if isinstance(batch, IncidentBatch) and batch.sliding.starts.shape[1] > 1:
            table = batch.sliding.table
            in_a_window = (table.window or 1) * len(table.names)
            if in_a_window + _BESIDE_THE_CELLS <= (1 - _FOR_RANDOM_SEARCH) * tries:
                values, most, asker = in_a_window, in_a_window, WindowAsker(batch)
        each = most + _BESIDE_THE_CELLS
        rounds = int((1 - _FOR_RANDOM_SEARCH) * tries / each) if most else 0
        asker = asker or asker_for(batch, _MOST_SLOPES // max(most, 1))
        at_once = max(_MOST_SLOPES // max(most * asker.width, 1), 1)
        early, current = _swapped(screen, leader).gain, leader.best
        for number in range(rounds):
            if screen and number and number == rounds // 3:
                current = _swapped(screen, leader)
            for rows in _left(batch, leader).split(at_once):
                if not len(rows):
                    break
                point = current.select(rows)
                found = self._round(asker.select(rows), point, movable, most, number)
                leader.offer(rows, found, ESTIMATED)
                if most == values:  # otherwise the next cells may still gain
                    found = _restarted(batch.select(rows), point, found, number)
                current = Best(
                    current.delta.index_copy(0, rows, found.delta),
                    current.gain.index_copy(0, rows, found.gain.to(current.gain)),
                )
            if 3 * number * each < 2 * tries - each:
                early = leader.best.gain
        _swapped(screen, leader)
        if len(rows := _left(batch, leader)):
            start, left = leader.best.select(rows), tries - rounds * each
            found = random_search(batch.select(rows), start, left, self.settings.seed, 0.1)
            leader.offer(rows, found, RANDOM, after=bool(rounds))
        return early

    def _round(self, asker: Asker, point: Best, movable: Tensor, most: int, number: int) -> Best:
        """Measure a linear model, find its best points from here and from elsewhere, and ask."""
        draws = generator_for(self.settings.seed, "probes", number)
        cells, size = asker.cells(movable, most, draws), _PROBES[number % len(_PROBES)]
        linear = measured(asker, point.delta, cells, size, draws)
        batch, region, best = asker.batch, linear.region, point
        near = self._climbed(linear, point.delta, number)
        far = self._climbed(linear, region.at_full_budget(batch.noise("start", number)), number)
        for tried in (far, *(point.delta.lerp(near, share) for share in _SHARES)):
            legal = region.legal(tried)
            best = best.keep(legal, batch.judge(legal))
        return best

    def _climbed(self, linear: LinearModel, start: Tensor, number: int) -> Tensor:
        goal, region = self.problem.goal, linear.region
        optimizer = SignSteps if goal.rewards_distortion else partial(Adam, rate=0.6, momentum=0.7)
        loss = Loss(ESTIMATED, goal.loss, goal.wanted, optimizer=optimizer)
        if region.max_changed and region.max_changed < region.by_column(region.low)[0].numel():
            picking = linear, Method(loss), number, _PICKING_COLUMNS, lambda _: None
            if isinstance(region, FeasibleRegion) and region.swaps:  # which have no slopes here
                start = SwapSearch(*picking).with_swaps_of(region.legal(start)).delta
            else:
                start = ColumnSearch(*picking).best().delta
            linear = linear.within(region.settled_on(start))
        widths = start.new_ones(len(start))
        return (
            Climb(linear, loss, optimizer(1.0), Best.unjudged(start), _CLIMB, widths, 0).run().delta
        )


def _left(batch: Batch, leader: Leader) -> Tensor:
    """Return the rows that have not crossed their threshold."""
    return marked(unfinished(leader.best, batch.stops))


def _swapped(screen: SwapScreen | None, leader: Leader) -> Best:
    if screen:
        rows = torch.arange(len(leader.best.gain), device=leader.best.gain.device)
        leader.offer(rows, screen.run(leader.best)[0], SWAPS)
    return leader.best


def _most_cells(values: int, tries: int) -> int:
    """Measure every value's slope if that leaves three rounds, and else leave six."""
    if values <= min(tries // 4, _MOST_CELLS):
        return values
    return max(min(tries // 7 - _BESIDE_THE_CELLS, _MOST_CELLS), 0)


def _restarted(batch: Batch, before: Best, after: Best, number: int) -> Best:
    stalled = after.gain - before.gain <= _STALLED * after.gain.abs()
    if not stalled.any():
        return after
    elsewhere = batch.region.at_full_budget(batch.noise("restart", number))
    delta = torch.where(spread(stalled, elsewhere), elsewhere, after.delta)
    return Best(delta, torch.where(stalled, batch.judge(delta), after.gain))

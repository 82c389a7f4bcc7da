"""A search that is ready for one Problem, and takes batch after batch."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from alma.data import Samples
from alma.gradients import Diagnosis
from alma.model.execution import Execution, keep_freed_memory
from alma.problem.problem import WON, Problem
from alma.problem.threats.feasible_region import FeasibleRegion
from alma.problem.threats.region import Region
from alma.problem.threats.threat import Threat
from alma.rows import evenly_spaced, marked, tiled
from alma.search.batch import Batch, PerInput
from alma.search.best import Best, Leader
from alma.search.climb import Climb
from alma.search.column_search import ColumnSearch
from alma.search.entries import UNLOCATED, Entries
from alma.search.examination import GradientTrials, Sample, examined, require_a_gradient
from alma.search.losses import ROUGH, Method, methods_for
from alma.search.race import Race
from alma.search.random_search import random_search
from alma.search.record import Record, total
from alma.search.rediagnosis import DIAGNOSING, TESTING, rediagnosed
from alma.search.searcher import Found, Known, Searcher
from alma.search.settings import Settings
from alma.search.steppers import SignSteps
from alma.search.swap_search import SwapSearch
from alma.search.switches.routes import Routes, find_routes

_FOR_PICKING = 7
"""The further budgets that a search gets for picking its columns, and for picking its swaps."""
_LOADING = 4.5
"""About the steps that checking a model's range and batches takes, before any pass is counted."""
_FREE_LOOK = 2.5
"""The steps per input that diagnosing the model may take for free. Any more come off the budget."""
_WORTH_REDUCING = 2**24
"""Input values × steps below which a search is too short to gain from lower precision."""
_WITHOUT_GRADIENT, _IF_HIDDEN, _FINE = 0.05, 0.3, 0.15
"""Shares of the steps: for the final search with no gradient, for that search where a part of the
model is opaque, and for `_fine_steps` on a model whose gradient oscillates."""


def lengthening(threat: Threat) -> int:
    """Return how many times its budget a search takes under this threat."""
    return 1 + _FOR_PICKING * (bool(threat.max_changed) + bool(threat.category))


def _picker_for(region: Region) -> type[SwapSearch | ColumnSearch] | None:
    if isinstance(region, FeasibleRegion) and region.swaps:
        return SwapSearch
    if region.max_changed and region.max_changed < region.by_column(region.low)[0].numel():
        return ColumnSearch
    return None


class Search(Searcher):
    """Diagnoses the model on a few of the `samples`, and chooses the repairs and the methods.

    `count` is the number of inputs that will be attacked, which sets how much that may cost. The
    default method also looks for switches on the inputs with the indices `among`, unless it is
    None.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        samples: Samples,
        count: int,
        among: Sequence[int] | None = None,
    ) -> None:
        super().__init__(problem, settings)
        tracer = problem.tracer
        self._samples, self._among, self._whole_budget = samples, among, settings.budget * count
        keep_freed_memory()
        begun = tracer.ledger.spent
        whole = Sample(samples.probe().to(tracer.device), samples.probed)
        diagnosis, self._screen = examined(problem, whole, self._whole_budget)
        self.diagnosis = diagnosis if settings.repairs else diagnosis.without_repairs()
        require_a_gradient(self.diagnosis)
        self.methods = methods_for(problem, self.diagnosis, settings, whole.inputs)
        self.explores = among is not None and settings.is_default_method and self.can_explore
        self.execution = self._after_gradient_trials(samples.values_each)
        self._routes: Routes | None = None
        if self.explores:
            left = self._whole_budget - (tracer.ledger.spent - begun)
            self._routes = self._found_routes(max(left, 0))
        spent = _LOADING + tracer.probing + tracer.ledger.spent - begun
        each = spent / (count * tracer.ledger.steps_for(whole.inputs[:1]))
        self._examining = max(each - _FREE_LOOK, 0)

    def _found_routes(self, budget: float) -> Routes:
        among = self._among or range(len(self._samples))

        def take(count: int) -> Sample:
            places = evenly_spaced(len(among), 1 if self._samples.mixed else count)
            indices = [among[place] for place in places]
            return Sample(self._samples.take(indices).to(self.problem.tracer.device), indices)

        known = self.problem, self.diagnosis, self.methods[0].loss
        return find_routes(*known, take, self._screen, budget)

    def run(self, batch: Batch, known: Known | None = None, budget: int | None = None) -> Found:
        budget, nothing = budget or self.settings.budget, torch.zeros_like(batch.region.low)
        if self.problem.threat.allows_nothing:
            return Found(nothing.contiguous(), ["none"] * len(nothing))
        # However much the diagnosis cost, the climbs get at least half of the budget.
        steps = max(budget - self._examining, budget / 2, min(budget, 8))
        with self.execution.applied_to(self.problem.tracer.model.module):
            gain = batch.judge(nothing) if batch.stops else nothing.new_zeros(len(nothing))
            branches = self._routes.branches if self._routes else None
            self.race = race = Race(batch, Leader(Best(nothing, gain)), branches)
            groups = self._groups(batch, marked(gain < WON), steps)
            record = total(
                self._raced(race, entries, known or Known(), budget) for entries in groups
            )
        found = Found(race.leader.best.delta.contiguous(), race.leader.methods, record)
        return replace(found, record=replace(record, steps=budget))

    def carried_on(self, batch: Batch, start: Tensor, steps: int, width: float = 1.0) -> Found:
        method, region = self.methods[0], batch.region.settled_on(start)
        begin, widths = Best.unjudged(region.project(start)), start.new_full((len(start),), width)
        optimizer = method.loss.optimizer(0.6)
        climb = Climb(batch.within(region), method.loss, optimizer, begin, steps, widths, 0)
        with self.execution.applied_to(self.problem.tracer.model.module):
            return Found(climb.run().delta.contiguous(), [method.name] * len(start))

    def within_less(self, batch: Batch, start: Tensor, steps: int) -> Tensor:
        if not batch.region.threat.category:
            return super().within_less(batch, start, steps)
        # A copy, since `race` must stay that of the whole region.
        return copy.copy(self).run(batch, Known(earlier=start), steps).delta

    def _after_gradient_trials(self, values_each: int) -> Execution:
        """Test the gradient, adapt `methods` to it, and return the fastest safe way to run passes.

        An erratic gradient adds a method that averages it over nearby points.
        """
        if self.problem.threat.eps == 0:
            return Execution()
        first = self.methods[0].loss
        trials = GradientTrials(
            self.problem, self._screen.first(1 + (self._whole_budget > 400)), first
        )
        if self.explores and trials.is_erratic():
            name = f"{first.name}, gradient averaged over noise"
            averaged = Method(replace(first, name=name, averaged=True))
            self.methods.insert(self.methods.count(self.methods[0]), averaged)
        elif self.explores and self.problem.goal.is_damage:
            cosine = trials.steadiness()
            self.methods = [
                replace(m, opening=cosine > ROUGH and m.name == "output", steadiness=cosine)
                for m in self.methods
            ]
        # Jumps make rounding matter, so a blocked model keeps its own arithmetic.
        smooth = all(blocker.kind == "random" for blocker in self.diagnosis.blockers)
        long = self._whole_budget * values_each >= _WORTH_REDUCING
        return trials.fastest(self.settings.precision == "auto" and smooth and long)

    def _groups(self, batch: Batch, rows: Tensor, steps: float) -> Iterator[Entries]:
        """Split the rows by the diagnosis that suits each."""
        usual, groups = self.diagnosis, []
        tests = usual.may_differ and (usual.measured.irregular or steps > 20 * TESTING)
        if self.explores and tests and isinstance(batch, PerInput) and len(rows):
            indices = [batch.indices[row] for row in rows.tolist()]
            sample = Sample(batch.inputs[rows].contiguous(), indices)
            groups = rediagnosed(self.problem, usual, bool(self.methods[0].loss.repairs), sample)
            steps = max(steps - TESTING, steps / 2)
        rest = torch.ones_like(rows, dtype=torch.bool)
        for places, own in groups:
            rest[places] = False
            yield self._entries(batch, rows[places], own, max(steps - DIAGNOSING, steps / 2))
        if rest.any():
            yield self._entries(batch, rows[rest], usual, steps)

    def _entries(self, batch: Batch, rows: Tensor, diagnosis: Diagnosis, steps: float) -> Entries:
        methods = self.methods
        if diagnosis is not self.diagnosis:
            methods = methods_for(self.problem, diagnosis, self.settings, self._screen.inputs)
        part = batch.select(rows)
        return Entries(self.problem, self.settings, diagnosis, methods, part, rows, steps)

    def _raced(self, race: Race, entries: Entries, known: Known, budget: int) -> Record:
        rows, diagnosis, region = entries.rows, entries.diagnosis, entries.batch.region
        if known.smaller is not None:
            entries.add_known("a smaller eps", known.smaller[rows], unfinished=False)
        if known.earlier is not None:
            entries.add_known(entries.methods[0].name, known.earlier[rows], unfinished=True)
        if picker := _picker_for(region):
            method, steps = entries.methods[0], (lengthening(self.problem.threat) - 1) * budget
            offer = partial(race.leader.offer, rows, method=method.name)
            picked = picker(entries.batch, method, self.settings.seed, steps, offer).best().delta
            entries.add_known(method.name, picked, unfinished=True)
            region = region.settled_on(picked)
        tries, fine = self._for_rivals(entries, budget)
        if self._routes:
            entries.add_far_sides(self._routes)
            ways = () if isinstance(entries.batch, PerInput) else self._routes.shared_ways
            entries.add_patterns([tiled(way, region.low.shape[1:]) for way in ways])
        rounds = entries.rounds(region)
        early = race.run(entries.first, entries.later, rounds)[rows]
        climbed = race.leader.best.gain[rows]
        if fine:
            self._fine_steps(race, entries, fine)
        polished = race.leader.best.gain[rows]
        if tries:
            self._without_gradient(race, rows, tries)
        blockers = [*entries.blockers, *(() if diagnosis is self.diagnosis else diagnosis.blockers)]
        if any("averaged over noise" in method for method in set(race.leader.methods)):
            blockers.append(UNLOCATED)
        return Record(
            inputs=len(rows),
            early=self._standing(early),
            climbed=self._standing(climbed),
            polished=self._standing(polished),
            final=self._standing(race.leader.best.gain[rows]),
            tries=tries,
            reachable=entries.reachable,
            unexplored=tuple(entries.unexplored),
            blockers=tuple(blockers),
        )

    def _for_rivals(self, entries: Entries, budget: int) -> tuple[int, int]:
        """Set aside the tries with no gradient and the fine steps, and return their numbers."""
        if not self.explores:
            return 0, 0
        diagnosis, costs = entries.diagnosis, entries.batch.costs
        hidden = diagnosis.is_hidden
        share = _IF_HIDDEN if hidden else _WITHOUT_GRADIENT
        tries = int(share * (entries.steps if hidden else budget) / costs.judge)
        tries = tries if tries >= 4 else 0  # fewer would show nothing
        rippled = diagnosis.has("misleading") or any(m.loss.averaged for m in entries.methods)
        fine = (
            int(_FINE * entries.steps / costs.slope)
            if rippled and diagnosis.own_gradient_runs
            else 0
        )
        entries.steps -= tries * costs.judge + fine * costs.slope
        return tries, fine

    def _fine_steps(self, race: Race, entries: Entries, steps: int) -> None:
        """Refine the best point with very short steps along the model's own gradient.

        Where the loss oscillates fast, a smoothed gradient finds the right area but not the local
        peak.
        """
        start, loss = race.leader.best.select(entries.rows), entries.methods[0].loss
        batch = entries.batch.within(entries.batch.region.settled_on(start.delta))
        own, widths = replace(loss, repairs=None), torch.ones_like(start.gain)
        found = Climb(batch, own, SignSteps(0.03), start, steps, widths, "fine").run()
        race.leader.offer(entries.rows, found, "fine steps", after=True)

    def _without_gradient(self, race: Race, rows: Tensor, tries: int) -> None:
        rows = rows[race.leader.best.gain[rows] < WON] if race.batch.stops else rows
        if len(rows):
            start = race.leader.best.select(rows)
            found = random_search(race.batch.select(rows), start, tries, self.settings.seed, 0.02)
            race.leader.offer(rows, found, "no gradient", after=True)

"""Attack a whole data set, batch by batch."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

from alma.data import Samples
from alma.gradients.blocker import Blocker
from alma.problem.problem import SURE_DRAWS, Problem
from alma.problem.scores import Scores
from alma.progress import Progress, part_of, silent
from alma.rows import evenly_spaced
from alma.search import smallest
from alma.search.batch import Batch, PerInput
from alma.search.batch_size import BatchSize
from alma.search.outcome import Outcome
from alma.search.queries.query_search import QuerySearch
from alma.search.record import Record
from alma.search.search import Search, lengthening
from alma.search.searcher import Found, Known, Searcher
from alma.search.settings import Settings
from alma.search.universal import MINIBATCH, Universal, split
from alma.search.workers import Workers

Deltas = Callable[[Sequence[int]], Tensor]
Find = Callable[[Batch, Sequence[int]], Found]
"""From a batch, and the numbers of its rows, to their perturbations."""

SCORING = 1.5
"""The steps that score one input: a clean, an attacked and a noisy pass."""
_EXAMINING = 2
"""The steps per input that a time plan reserves for diagnosing the model before the search."""


class Passes(NamedTuple):
    """Attacked inputs of single passes through the model."""

    attack: "Attack"
    scores: Scores
    deltas: Deltas


class Attack:
    """Searches and scores a data set at one eps.

    With `sample`, only that many evenly spaced inputs are attacked.
    """

    def __init__(
        self, problem: Problem, samples: Samples, settings: Settings, sample: int | None = None
    ) -> None:
        self.problem, self.samples, self.settings = problem, samples, settings
        self.device, self.ledger = problem.tracer.device, problem.tracer.ledger
        size = 1 if samples.mixed else settings.batch_size or (1 if samples.own_size else None)
        self.batches = BatchSize.suited_to(problem.tracer, samples.for_model, size)
        self.fitted: list[int] = []
        self.scored: Sequence[int] = range(len(samples))
        if settings.universal:
            self.fitted, self.scored = split(len(samples), samples.values_each)
        if sample and sample < len(self.scored):
            self.scored = [self.scored[row] for row in evenly_spaced(len(self.scored), sample)]
        self.shared: Found | None = None
        """The universal perturbation, once it is fitted."""
        self.on_pace: Callable[[float], None] | None = None
        """Is told once, after the first steps, how many seconds a step takes."""
        self._search: Searcher | None = None
        self._in_hand: tuple[Sequence[int], float] | None = None
        """The rows that are being searched, and the ledger's count when they were begun."""

    def like(self, problem: Problem, settings: Settings) -> "Attack":
        """Return another attack on these inputs, in batches that are known to fit."""
        other = type(self)(problem, self.samples, settings)
        other.batches = self.batches
        return other

    def as_one(self, indices: Sequence[int]) -> "Attack":
        """Return this attack with a batch that holds all these inputs, if they fit."""
        other = copy.copy(self)
        other.batches = replace(self.batches, size=len(indices))
        return other

    def under(self, problem: Problem) -> "Attack":
        """Return this attack at another eps. The model is not examined again."""
        other = self.like(problem, self.settings)
        other._search = copy.copy(self.search)
        other._search.problem = problem
        return other

    @property
    def by_queries(self) -> bool:
        """Whether the attacker may only ask the model, and has none of its gradients."""
        tracer = self.problem.tracer
        return bool(tracer.model.is_closed or self.settings.queries or tracer.transfer_from)

    @property
    def search(self) -> Searcher:
        return self._search or self._prepare()

    def _prepare(self) -> Searcher:
        problem, samples = self.problem, self.samples.for_model
        probes = BatchSize.whole(problem.tracer, samples, len(samples.probed))
        count, among = self.examined()

        def make() -> Searcher:
            if self.by_queries:
                return QuerySearch(problem, self.settings, samples, count)
            return Search(problem, self.settings, samples, count, among)

        self._search = probes.retrying(make)
        return self._search

    def examined(self) -> tuple[int, Sequence[int]]:
        """Return how many inputs of the model are searched, and those to look for switches on."""
        return min(len(self.fitted), MINIBATCH) or len(self.scored), self.fitted or self.scored

    def clean_passes(self, scores: Scores) -> tuple["Attack", Scores]:
        """Return an attack and scores that tell how well the model reconstructs."""
        return self, scores

    def attacked_passes(self, scores: Scores, deltas: Deltas, most: int) -> Passes:
        """Return some of the results, at least `most` if there are so many, to assign blame on."""
        return Passes(self, scores, deltas)

    @property
    def is_prepared(self) -> bool:
        """Whether the model has been examined."""
        return self._search is not None

    def blockers(self, record: Record) -> tuple[Blocker, ...]:
        """Return the blockers of the first diagnosis, and those that only some inputs met later."""
        return tuple(dict.fromkeys((*self.search.diagnosis.blockers, *record.blockers)))

    def inputs(self, indices: Sequence[int]) -> Tensor:
        return self.samples.take(indices).to(self.device)

    def work(self, inputs: int | None = None) -> float:
        """Return about the steps that attacking and scoring so many inputs takes."""
        threat, settings = self.problem.threat, self.settings
        inputs = len(self.scored) if inputs is None else inputs
        search = settings.budget * lengthening(threat) + _EXAMINING
        if threat.smallest:
            judging = SURE_DRAWS if self.problem.tracer.random else 2
            each = smallest.steps_of_a_round(settings.budget)
            search += smallest.USUAL_ROUNDS * (
                each * (lengthening(threat) if threat.category else 1) + judging
            )
        if self.by_queries:  # whose budget covers the columns and the bisection too
            search = settings.query_budget // 2
        scoring = SCORING * (settings.scoring_draws if self.problem.tracer.random else 1)
        searched = min(len(self.fitted), MINIBATCH) if settings.universal else inputs
        return self.mean_size * (searched * search + inputs * scoring)

    @cached_property
    def mean_size(self) -> float:
        """The mean size of an input relative to the first, which is the ledger's unit of work."""
        sizes = [math.prod(size) for size in self.samples.sizes] or [1]
        return sum(sizes) / len(sizes) / sizes[0]

    def size_of(self, rows: Sequence[int]) -> float:
        """Return that for the inputs of one batch."""
        return math.prod(self.samples.shape_of(rows[0])) / self.samples.values_each

    def fit_shared(self, workers: Workers, progress: Progress, known: Known | None = None) -> Found:
        with self.ledger.reporting(self._paced(progress), self.work(0) / workers.count):
            self._begin(self.scored[: self.batches.size])
            self.shared = self._universal(workers, lambda batch, _: self.search.run(batch, known))
        return self.shared

    def run(
        self,
        indices: Sequence[int],
        progress: Progress = silent,
        find: Find | None = None,
    ) -> Iterator[Outcome]:
        """Attack these inputs, with the search or with a `find` that calls it in its own way."""
        if self.settings.universal and not self.shared:
            share = self.work(0) / self.work(len(indices))
            self.fit_shared(Workers(), part_of(progress, 0, share))
            progress = part_of(progress, share, 1 - share)
        each = self.work(1) - self.work(0)
        if indices and not self.is_prepared:
            share = min(_EXAMINING / each, 10 / (each * len(indices)), 0.5)
            with self.ledger.reporting(part_of(progress, 0, share), share * each * len(indices)):
                self._prepare()
            progress = part_of(progress, share, 1 - share)
        done = 0

        def attacked(rows: list[int]) -> Outcome:
            part = part_of(progress, done / len(indices), len(rows) / len(indices))
            with self.ledger.reporting(self._paced(part), len(rows) * each):
                return self._attacked(rows, found)

        def found(batch: Batch, rows: Sequence[int]) -> Found:
            if self.shared:
                return replace(self.shared, record=Record())
            self._begin(rows)
            return self._refined(batch, rows, find(batch, rows) if find else self.search.run(batch))

        for outcome in self.batches.over(indices, attacked):
            done += len(outcome.indices)
            progress(done / len(indices))
            yield outcome
            self._in_hand = None

    def cut_short(self) -> Outcome | None:
        """Score the best that was found for the batch in hand, when `run` was stopped."""
        if self._in_hand is None or self.search.race is None:
            return None
        rows, begun = self._in_hand
        steps = int((self.ledger.spent - begun) / (len(rows) * self.mean_size))
        found = self.search.so_far()
        methods = found.methods * (len(rows) // len(found.methods))
        places = [place for place, method in enumerate(methods) if method != "none"]
        if not places:
            return None
        rows = [rows[place] for place in places]
        delta = found.delta if len(found.delta) == 1 else found.delta[places]
        outcome = self._scored(self.inputs(rows), rows, delta)
        return replace(outcome, methods=[methods[p] for p in places], record=Record(steps=steps))

    def try_out(self, indices: Sequence[int], find: Find) -> Iterator[Outcome]:
        """Attack some of the inputs with another search."""
        if not self.settings.universal:
            return self.batches.over(indices, lambda rows: self._attacked(rows, find))
        found = self._universal(Workers(), find)
        outcomes = self.replay(indices, lambda _: found.delta)
        return (replace(outcome, record=found.record) for outcome in outcomes)

    def replay(
        self, indices: Sequence[int], delta: Deltas, detailed: bool = False
    ) -> Iterator[Outcome]:
        """Score given perturbations."""
        return self.batches.over(
            indices, lambda rows: self._scored(self.inputs(rows), rows, delta(rows), detailed)
        )

    def measure(
        self, inputs: Tensor, indices: Sequence[int], attacked: Tensor, detailed: bool = False
    ) -> Outcome:
        seed, draws = self.settings.seed, self.settings.scoring_draws
        examples, scores = self.problem.measure(inputs, indices, attacked, seed, draws, detailed)
        return Outcome(indices, examples, scores)

    def _begin(self, rows: Sequence[int]) -> None:
        self.search.race = None
        self._in_hand = rows, self.ledger.spent

    def _paced(self, progress: Progress) -> Progress:
        """Return `progress`, which now also times the first steps for `on_pace`."""
        marks: list[tuple[float, float]] = []

        def report(done: float) -> None:
            if self.on_pace and self._in_hand:
                marks.append((time.monotonic(), self.ledger.spent))
                # The first two passes are the clean one, and the one that sets the kernels up.
                (then, before), (now, spent) = marks[min(2, len(marks) - 1)], marks[-1]
                if now - then > 1 and spent > before:
                    tell, self.on_pace = self.on_pace, None
                    tell((now - then) / (spent - before))
            progress(done)

        return report

    def _refined(self, batch: Batch, rows: Sequence[int], found: Found) -> Found:
        if not self.problem.threat.smallest:
            return found
        return smallest.shrunk(self.search, batch, found, partial(self._succeeds, rows))

    def _succeeds(self, indices: Sequence[int], rows: Tensor, delta: Tensor) -> Tensor:
        chosen = [indices[row] for row in rows.tolist()]
        inputs, problem = self.inputs(chosen), self.problem
        if problem.tracer.random:  # the draws that score it must play no part in choosing it
            attacked = problem.threat.apply(inputs, chosen, delta)
            return problem.surely_won(inputs, chosen, attacked, self.settings.seed)
        scores = self._scored(inputs, chosen, delta).scores
        return problem.goal.met(scores.score) & ~problem.goal.met(scores.clean_score)

    def _universal(self, workers: Workers, find: Find) -> Found:
        inputs, search = self.samples.take(self.fitted), self.search

        def fit() -> Found:
            whole = search.batch(inputs[:1].to(self.device), self.fitted[:1])
            assert isinstance(whole, PerInput)
            shared = Universal(whole, inputs, self.fitted, self.batches.size, workers)
            return self._with_queries(find, shared, [0])

        # A worker that started over by itself would be out of step with the others' sums.
        return self.batches.retrying(fit) if workers.count == 1 else fit()

    def _attacked(self, rows: list[int], find: Find) -> Outcome:
        inputs = self.inputs(rows)
        found = self._with_queries(find, self.search.batch(inputs, rows), rows)
        methods = found.methods * (len(rows) // len(found.methods))
        return replace(
            self._scored(inputs, rows, found.delta), methods=methods, record=found.record
        )

    def _with_queries(self, find: Find, batch: Batch, rows: Sequence[int]) -> Found:
        begun = self.ledger.spent
        found = find(batch, rows)
        if not self.by_queries:
            return found
        # The ledger charges half a step for a pass with no gradient.
        queries = 2 * (self.ledger.spent - begun) / self.size_of(rows)
        return replace(found, record=replace(found.record, queries=round(queries)))

    def _scored(
        self, inputs: Tensor, indices: Sequence[int], delta: Tensor, detailed: bool = False
    ) -> Outcome:
        attacked = self.problem.threat.apply(inputs, indices, delta)
        return self.measure(inputs, indices, attacked, detailed)

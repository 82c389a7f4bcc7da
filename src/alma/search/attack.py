"""Attack a whole data set, batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from alma.compute.batch_size import BatchSize
from alma.compute.workers import Workers
from alma.data import Samples
from alma.problem import Outcome, Problem
from alma.progress import Progress, part_of, silent
from alma.results import AttackResult, Blocker
from alma.rows import evenly_spaced
from alma.search.batch import Batch
from alma.search.exploring import Explorer
from alma.search.search import Found, Search
from alma.search.settings import Settings
from alma.search.smallest import shrunk
from alma.search.universal import Universal, split

Deltas = Callable[[Sequence[int]], Tensor]
Find = Callable[[Batch, Sequence[int]], Found]
"""From a batch, and the numbers of its rows, to their perturbations."""

_PILOTED = 3
"""The pilot's sample has so many times as many inputs as the diagnosis has."""


class Attack:
    """With `thorough`, the default method explores even where the user has counted its steps."""

    def __init__(
        self, problem: Problem, samples: Samples, settings: Settings, thorough: bool = False
    ) -> None:
        self.problem, self.samples, self.settings = problem, samples, settings
        self.can_explore = problem.threat.eps > 0 and not problem.tracer.encoder_only
        wanted = settings.is_default_method if thorough else settings.explores
        self.explores = self.can_explore and wanted
        self.device = problem.tracer.device
        size = 1 if samples.mixed else settings.batch_size or (1 if samples.own_size else None)
        self.batches = BatchSize.suited_to(problem.tracer, samples, size)
        self.fitted: list[int] = []
        self.scored: Sequence[int] = range(len(samples))
        if settings.universal:
            self.fitted, self.scored = split(len(samples), samples.values_each)
        self.shared: Found | None = None
        """The universal perturbation, once it is fitted."""

    @cached_property
    def search(self) -> Search:
        problem, samples = self.problem, self.samples
        probes = BatchSize.whole(problem.tracer, samples, len(samples.probed))
        return probes.retrying(partial(Search, problem, self.settings, samples, len(samples)))

    @cached_property
    def explorer(self) -> Explorer:
        def sample() -> tuple[Tensor, list[int]]:
            among: Sequence[int] = self.fitted or range(len(self.samples))
            count = 1 if self.samples.mixed else _PILOTED * self.search.at_once
            indices = [among[place] for place in evenly_spaced(len(among), count)]
            return self.inputs(indices), indices

        return Explorer(self.search, sample)

    @property
    def blockers(self) -> tuple[Blocker, ...]:
        """Those of the diagnosis, and those that the inputs have met so far."""
        return tuple(
            dict.fromkeys((*self.search.diagnosis.blockers, *sorted(self.explorer.met, key=str)))
        )

    def find(self, batch: Batch, progress: Progress = silent) -> Found:
        return (self.explorer if self.explores else self.search).run(batch, progress)

    def inputs(self, indices: Sequence[int]) -> Tensor:
        return self.samples.take(indices).to(self.device)

    def fit_shared(self, workers: Workers, progress: Progress) -> Found:
        self.shared = self._universal(workers, lambda batch, _: self.find(batch, progress))
        return self.shared

    def run(self, indices: Sequence[int], progress: Progress = silent) -> Iterator[Outcome]:
        if self.settings.universal and not self.shared:
            self.fit_shared(Workers(), progress)
            progress = silent
        done = 0

        def find(batch: Batch, rows: Sequence[int]) -> Found:
            part = part_of(progress, done / len(indices), len(rows) / len(indices))
            return self._smallest(batch, rows, self.shared or self.find(batch, part))

        for outcome in self._each(indices, find):
            done += len(outcome.indices)
            progress(done / len(indices))
            yield outcome

    def try_out(self, indices: Sequence[int], find: Find) -> Iterator[Outcome]:
        """Attack some of the inputs with another search."""
        if not self.settings.universal:
            return self._each(indices, find)
        found = self._universal(Workers(), find)
        return self.replay(indices, lambda _: found.delta)

    def carry_on(self, indices: Sequence[int], delta: Deltas) -> Iterator[Outcome]:
        """Search on from perturbations that something else has found."""

        def find(batch: Batch, rows: Sequence[int]) -> Found:
            start = batch.region.legal(delta(rows).to(self.device))
            return self._smallest(batch, rows, self.explorer.carried_on(batch, start))

        return self._each(indices, find)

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
        return self.problem.measure(inputs, indices, attacked, seed, draws, detailed)

    def result(self, progress: Progress = silent) -> AttackResult:
        """Attack every input, and gather the results where the data is."""
        home, parts, methods = self.samples.device, [], list[str]()
        for outcome in self.run(range(len(self.samples)), progress):
            attacked = outcome.tensors["attacked"]
            own = {"adversarial": attacked, "perturbation": attacked - outcome.tensors["original"]}
            parts.append({name: value.to(home) for name, value in (own | outcome.scores).items()})
            methods += outcome.methods
        pictures = ("adversarial", "perturbation") if self.samples.own_size else ()
        listed = {name: [row for part in parts for row in part.pop(name)] for name in pictures}
        found: dict[str, Any] = joined(parts) | listed
        if self.shared:
            delta = self.shared.delta.to(home)
            found["perturbation"] = self.problem.threat.apply(torch.zeros_like(delta), None, delta)
        held_out = torch.ones_like(found.pop("clean_damage"), dtype=torch.bool)
        held_out[self.fitted] = False
        goal, blockers = self.problem.goal, self.blockers
        return AttackResult(
            **found,
            held_out=held_out,
            methods=tuple(methods),
            blockers=blockers,
            succeeded=goal.succeeded(found["score"], found["clean_score"]),
            already=None if goal.threshold is None else goal.met(found["clean_score"]),
        )

    def _smallest(self, batch: Batch, rows: Sequence[int], found: Found) -> Found:
        if not self.problem.threat.smallest:
            return found
        return shrunk(self.search, batch, found, partial(self._succeeds, rows))

    def _succeeds(self, indices: Sequence[int], rows: Tensor, delta: Tensor) -> Tensor:
        chosen = [indices[row] for row in rows.tolist()]
        return self._scored(self.inputs(chosen), chosen, delta).scores["radius"].isfinite()

    def _universal(self, workers: Workers, find: Find) -> Found:
        inputs, search = self.samples.take(self.fitted), self.search

        def fit() -> Found:
            whole = search.batch(inputs[:1].to(self.device), self.fitted[:1])
            return find(Universal(whole, inputs, self.fitted, self.batches.size, workers), [0])

        # A worker that started over by itself would be out of step with the others' sums.
        return self.batches.retrying(fit) if workers.count == 1 else fit()

    def _each(self, indices: Sequence[int], find: Find) -> Iterator[Outcome]:
        search = self.search

        def work(rows: list[int]) -> Outcome:
            inputs = self.inputs(rows)
            found = find(search.batch(inputs, rows), rows)
            methods = found.methods * (len(rows) // len(found.methods))
            scored = self._scored(inputs, rows, found.delta)
            return replace(scored, methods=methods, further_steps=found.further_steps)

        return self.batches.over(indices, work)

    def _scored(
        self, inputs: Tensor, indices: Sequence[int], delta: Tensor, detailed: bool = False
    ) -> Outcome:
        attacked = self.problem.threat.apply(inputs, indices, delta)
        return self.measure(inputs, indices, attacked, detailed)


def joined(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the batches' tensors, name by name."""
    listed = list(parts)
    return {name: torch.cat([part[name] for part in listed]) for name in listed[0]}

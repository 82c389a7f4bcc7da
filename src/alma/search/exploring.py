"""The default attack: the search, and then what a climb from the clean input cannot find."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from alma.gradients.switches import Route
from alma.problem import WON
from alma.progress import Progress, part_of
from alma.results import Blocker
from alma.rows import marked, spread
from alma.search import smoothing
from alma.search.batch import Batch, PerInput
from alma.search.crossing import Crossing, Threshold, climb_held, cross
from alma.search.far_sides import FarSides
from alma.search.leader import Leader
from alma.search.optimizers import Best
from alma.search.pilot import Pilot
from alma.search.random_search import random_search
from alma.search.rediagnosis import searches_for
from alma.search.search import Found, Search
from alma.search.starts import patterns

_PROMISING = 0.85
"""A start that gains this share of the best so far, before any search, is searched from."""


class Explorer:
    """`sample` loads the fixed inputs, and their numbers, that the pilot runs on."""

    def __init__(self, search: Search, sample: Callable[[], tuple[Tensor, list[int]]]) -> None:
        self.search, self._sample = search, sample
        self.met: dict[Blocker, None] = {}
        """The blockers that only some inputs have met."""
        self._steps = search.settings.exploring_steps

    @cached_property
    def pilot(self) -> Pilot:
        pilot = Pilot(self.search, *self._sample())
        self.met |= dict.fromkeys(pilot.blockers)
        return pilot

    def run(self, batch: Batch, progress: Progress) -> Found:
        if not isinstance(batch, PerInput):
            leader = self._leader(batch, self.search.run(batch, progress))
            self._from_starts(batch, leader, torch.zeros_like(leader.delta), self.pilot.far_starts)
            return Found(leader.delta, leader.methods)
        found, batch.stepped = self._searched(batch, part_of(progress, 0, 0.95))
        leader = self._leader(batch, found)
        self._where_it_ended(batch, leader)
        self._across_switches(batch, leader)
        self._from_starts(batch, leader, batch.inputs)
        self._past_the_gradient(batch, leader)
        return Found(leader.delta, leader.methods, max(batch.stepped.values(), default=0))

    def carried_on(self, batch: Batch, start: Tensor) -> Found:
        """Search on from points that something else found, and keep them if nothing beats them."""
        leader = self._leader(batch, Found(start, [""] * len(start)))
        rows = marked(leader.open)
        self._refine(batch, leader, rows, start[rows], start[rows])
        return Found(leader.delta, leader.methods)

    def crossings(self, batch: PerInput) -> Iterator[tuple[Route, Crossing]]:
        for route in self.pilot.routes:
            crossing = cross(self.pilot.gates, [route] * len(batch.inputs), batch)
            if route[0].gate.kind == "number":
                jump = Threshold.before(batch, crossing.delta, crossing.normal).jump
                crossing = crossing._replace(over=jump > 0)
            yield route, crossing

    def suited(self, batch: PerInput, delta: Tensor) -> list[tuple[Tensor, Search]]:
        """Split a batch by the search that suits each row at `delta`. The usual one comes first."""
        groups = searches_for(self.search, batch, delta)
        usual = torch.ones(len(delta), dtype=torch.bool, device=delta.device)
        for rows, search in groups:
            usual[rows] = False
            self.met |= dict.fromkeys(search.diagnosis.blockers)
        return [(marked(usual), self.search), *groups]

    def _leader(self, batch: Batch, found: Found) -> Leader:
        stops = self.search.problem.stops and not batch.noisy and isinstance(batch, PerInput)
        gain = batch.judge(found.delta)
        return Leader(found.delta.clone(), gain, list(found.methods), WON if stops else math.inf)

    def _searched(self, batch: PerInput, progress: Progress) -> tuple[Found, Counter[int]]:
        """Also return the steps past the usual budget, for inputs with a search of their own."""
        delta, methods, done = torch.zeros_like(batch.inputs), [""] * len(batch.inputs), 0
        further = Counter[int]()
        for rows, search, part in self._parts(batch, torch.zeros_like(delta)):
            found = search.run(part, part_of(progress, done / len(delta), len(rows) / len(delta)))
            delta[rows], done = found.delta, done + len(rows)
            for row, method in zip(rows.tolist(), found.methods, strict=True):
                methods[row] = method
                further[batch.indices[row]] = max(search.budget - self.search.budget, 0)
        return Found(delta.contiguous(), methods), further

    def _parts(self, batch: PerInput, delta: Tensor) -> Iterator[tuple[Tensor, Search, PerInput]]:
        for rows, search in self.suited(batch, delta):
            if len(rows):
                part = batch if len(rows) == len(delta) else batch.select(rows)
                yield rows, search, part if search is self.search else search.taking(part)

    def _where_it_ended(self, batch: PerInput, leader: Leader) -> None:
        """An attacked input may have met a blocker that its clean one does not."""
        rows = marked(leader.open)
        if not len(rows) or not self.search.diagnosis.may_differ:
            return
        for own, search, part in self._parts(batch.select(rows), leader.delta[rows]):
            if search is not self.search:
                found = search.carried_on(part, leader.delta[rows[own]])
                leader.offer(rows[own], Best(found.delta, part.judge(found.delta)), found.methods)

    def _across_switches(self, batch: PerInput, leader: Leader) -> None:
        rows = marked(leader.open)
        if len(rows) and self.pilot.routes:
            batch = batch.select(rows)
            gates, usual = self.pilot.gates, self.search.diagnosis
            far_sides = FarSides(gates, usual, self._parts, self._steps, len(leader.delta))
            far_sides.search(batch, rows, leader, dict(self.crossings(batch)))

    def _from_starts(
        self, batch: Batch, leader: Leader, inputs: Tensor, more: Sequence[Tensor] = ()
    ) -> None:
        rows = marked(leader.open)
        if not len(rows):
            return
        part, inputs = batch if leader.open.all() else batch.select(rows), inputs[rows]
        learnt = [*more, *self.pilot.starts.values()]
        learnt = [start for start in learnt if start.shape == inputs.shape[1:]]
        origins = [None] * len(more) + list(self.pilot.starts) if learnt else []
        named = [("what worked on another input", start[None]) for start in learnt]
        # Each costs two passes, which a small budget cannot spare for all.
        most = max(self.search.settings.budget // 44, 2)
        named += itertools.islice(patterns(inputs), max(most - len(named), 2))
        best = Best(torch.zeros_like(inputs), torch.full_like(leader.gain[rows], -math.inf))
        normal, numbers = torch.zeros_like(inputs), torch.zeros_like(rows)
        for (number, (_, direction)), sign in itertools.product(enumerate(named), (1, -1)):
            start = part.region.at_full_budget(sign * direction)
            gain = part.judge(start)
            if isinstance(part, PerInput) and number < len(origins):  # its own search went further
                own = [index == origins[number] for index in part.indices]
                gain = gain.masked_fill(torch.tensor(own, device=gain.device), -math.inf)
            numbers[gain > best.score] = number
            normal = torch.where(spread(gain > best.score, normal), sign * direction, normal)
            best = best.keep(start, gain)
        near = best.score > leader.gain[rows] - (1 - _PROMISING) * leader.gain[rows].abs()
        names = [f"from {named[number][0]}" for number in numbers[near].tolist()]
        leader.offer(rows[near], Best(best.delta[near], best.score[near]), names)
        self._refine(batch, leader, rows[near], best.delta[near], normal[near], names)

    def _refine(
        self,
        batch: Batch,
        leader: Leader,
        rows: Tensor,
        start: Tensor,
        normal: Tensor,
        methods: Sequence[str] | str = "",
    ) -> None:
        """Search on from points that may lie beyond a switch which we cannot see."""
        if not len(rows):
            return
        part = batch.select(rows)
        guide = Threshold.before(part, start, normal)
        held = climb_held(part, self.search.losses[0], guide, start, self._steps)
        leader.offer(rows, held, methods)

    def _past_the_gradient(self, batch: PerInput, leader: Leader) -> None:
        """Finish in the ways that suit a gradient which is a guess, or which misleads."""
        search, diagnosis, seed = self.search, self.search.diagnosis, self.search.settings.seed
        ways: dict[str, Callable[[Batch, Tensor], Best]] = {}
        if self.pilot.misled:
            ways["gradient averaged over noise"] = lambda part, start: smoothing.averaged(
                part, search.losses[0], search.budget, seed
            )
        if self.pilot.misled or (diagnosis.has("misleading") and diagnosis.own_gradient_runs):
            own = replace(search.losses[0], repaired=False)
            ways["fine steps"] = lambda part, start: smoothing.polished(part, own, start)
        if diagnosis.has("opaque", "unknown"):
            ways["no gradient"] = lambda part, start: random_search(
                part, search.settings.budget // 3, seed, start
            )
        for name, way in ways.items():
            rows = marked(leader.open)
            if len(rows):
                methods = [f"{leader.methods[row]}, then {name}" for row in rows.tolist()]
                leader.offer(rows, way(batch.select(rows), leader.delta[rows]), methods)

"""The default attack: the search, and then what a climb from the clean input cannot find."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from alma.gradients.switches import Route
from alma.problem import WON
from alma.progress import Progress, part_of
from alma.results import Blocker
from alma.rows import spread
from alma.search import smoothing
from alma.search.batch import Batch, PerInput
from alma.search.crossing import Crossing, Threshold, along_routes, climb_held, cross
from alma.search.optimizers import Best
from alma.search.pilot import Pilot
from alma.search.random_search import random_search
from alma.search.rediagnosis import searches_for
from alma.search.search import Found, Search
from alma.search.starts import patterns

ACROSS = "across "
"""Begins the method of an input whose worst case lies beyond a switch."""
_PROMISING = 0.85
"""A start that gains this share of the best so far, before any search, is searched from."""
_WORTH_FOLLOWING = 0.7
"""Behind a repair, waking one channel of a wide layer must at once gain this share of the best."""
_ROUTES_EACH = 2
"""How many far sides each input searches: those where it gains most on arrival."""


@dataclass
class Leader:
    """Each row's best point so far, and what found it."""

    delta: Tensor
    gain: Tensor
    methods: list[str]
    most: float
    """The gain at which a row is finished."""

    @property
    def open(self) -> Tensor:
        return self.gain < self.most

    def offer(self, rows: Tensor, found: Best, method: str | Sequence[str]) -> Tensor:
        """Keep what is better, and return those of `rows`."""
        better = (found.score > self.gain[rows]) & self.open[rows]
        self.delta[rows[better]], self.gain[rows[better]] = found.delta[better], found.score[better]
        for place in _where(better).tolist():
            self.methods[int(rows[place])] = method if isinstance(method, str) else method[place]
        return rows[better]

    def is_near(self, rows: Tensor, gain: Tensor) -> Tensor:
        best = self.gain[rows]
        return (gain > best - (1 - _PROMISING) * best.abs()) & self.open[rows]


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
        leader = self._leader(batch, self._searched(batch, part_of(progress, 0, 0.95)))
        batch.stepped = Counter()
        self._where_it_ended(batch, leader)
        self._across_switches(batch, leader)
        self._from_starts(batch, leader, batch.inputs)
        self._past_the_gradient(batch, leader)
        return Found(leader.delta, leader.methods, max(batch.stepped.values(), default=0))

    def carried_on(self, batch: Batch, start: Tensor) -> Found:
        """Search on from points that something else found, and keep them if nothing beats them."""
        leader = self._leader(batch, Found(start, [""] * len(start)))
        rows = _where(leader.open)
        self._refine(batch, leader, rows, start[rows], start[rows])
        return Found(leader.delta, leader.methods)

    def crossings(self, batch: PerInput) -> Iterator[tuple[Route, Crossing]]:
        for route in self.pilot.routes:
            crossing = cross(self.pilot.gates, route, batch)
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
        return [(_where(usual), self.search), *groups]

    def _leader(self, batch: Batch, found: Found) -> Leader:
        stops = self.search.problem.stops and not batch.noisy and isinstance(batch, PerInput)
        gain = batch.judge(found.delta)
        return Leader(found.delta.clone(), gain, list(found.methods), WON if stops else math.inf)

    def _searched(self, batch: PerInput, progress: Progress) -> Found:
        delta, methods, done = torch.zeros_like(batch.inputs), [""] * len(batch.inputs), 0
        for rows, search, part in self._parts(batch, torch.zeros_like(delta)):
            found = search.run(part, part_of(progress, done / len(delta), len(rows) / len(delta)))
            delta[rows], done = found.delta, done + len(rows)
            for row, method in zip(rows.tolist(), found.methods, strict=True):
                methods[row] = method
        return Found(delta.contiguous(), methods)

    def _parts(self, batch: PerInput, delta: Tensor) -> Iterator[tuple[Tensor, Search, PerInput]]:
        for rows, search in self.suited(batch, delta):
            if len(rows):
                part = batch if len(rows) == len(delta) else batch.select(rows)
                yield rows, search, part if search is self.search else search.taking(part)

    def _where_it_ended(self, batch: PerInput, leader: Leader) -> None:
        """An attacked input may have met a blocker that its clean one does not."""
        rows = _where(leader.open)
        if not len(rows) or not self.search.diagnosis.may_differ:
            return
        for own, search, part in self._parts(batch.select(rows), leader.delta[rows]):
            if search is not self.search:
                found = search.carried_on(part, leader.delta[rows[own]])
                leader.offer(rows[own], Best(found.delta, part.judge(found.delta)), found.methods)

    def _across_switches(self, batch: PerInput, leader: Leader) -> None:
        rows = _where(leader.open)
        if not len(rows) or not self.pilot.routes:
            return
        batch = batch.select(rows)
        routes, crossings = zip(*self.crossings(batch), strict=True)
        arrivals = self._arrivals(batch, leader.gain[rows], routes, crossings)
        stacked = Crossing(*map(torch.stack, zip(*crossings, strict=True)))
        # A few rows take as long as many, so each takes its own route in one batch of its kind.
        kinds = [_kind(route) for route in routes]
        ranked = zip(*arrivals.sort(dim=0, descending=True, stable=True), strict=True)
        for (gains, taken), kind in itertools.product([*ranked][:_ROUTES_EACH], sorted({*kinds})):
            alike = torch.tensor([each == kind for each in kinds], device=taken.device)
            own = _where((gains > -math.inf) & alike[taken])
            if not len(own):
                continue
            for some, search, part in self._parts(
                batch.select(own), stacked.delta[taken[own], own]
            ):
                numbers = taken[own[some]]
                arrived = Crossing(*(tensor[numbers, own[some]] for tensor in stacked))
                each = [routes[number] for number in numbers.tolist()]
                self._far_side(search, part, leader, rows[own[some]], each, arrived)

    def _arrivals(
        self, batch: PerInput, best: Tensor, routes: Sequence[Route], crossings: Sequence[Crossing]
    ) -> Tensor:
        """Return routes × rows: the gain on the far side, or −∞ where that deserves no search."""
        gains = best.new_full((len(routes), len(best)), -math.inf)
        for own, crossing in zip(gains, crossings, strict=True):
            if len(over := _where(crossing.over)):
                own[over] = batch.select(over).judge(crossing.delta[over])
        if self.search.diagnosis.has_repairs:  # surrogates have tried a wide layer's units already
            minor = [number for number, route in enumerate(routes) if not route[-1].decides]
            for number in (number for number in minor if not routes[number][-1].exact):
                gains[number, gains[number] < _WORTH_FOLLOWING * best] = -math.inf
            gains[minor] = gains[minor].where(gains[minor] >= gains.amax(0), -math.inf)
        return gains

    def _far_side(
        self,
        search: Search,
        batch: PerInput,
        leader: Leader,
        rows: Tensor,
        routes: list[Route],
        crossing: Crossing,
    ) -> None:
        exact, kink = _kind(routes[0])
        # The best point on the near side shows which way the rest of the model is most sensitive.
        near = leader.delta[rows]
        starts = [crossing.delta] if batch.region.max_changed else [crossing.delta, near]
        best = Best(crossing.delta, batch.judge(crossing.delta))
        together = len(starts) if exact and 2 * len(rows) <= len(leader.delta) else 1
        part = batch.select(torch.arange(len(rows)).to(rows).repeat(together))
        guide = (
            along_routes(self.pilot.gates, routes * together, part)
            if exact
            else Threshold.before(part, crossing.delta, crossing.normal)
        )
        # Behind a repair, the run with surrogates that follows does the rest.
        steps = self._steps // 2 if search.diagnosis.has_repairs else self._steps
        for start in torch.cat(starts).split(len(part.inputs)):
            found = climb_held(part, search.losses[0], guide, start, steps)
            for own in zip(found.delta.chunk(together), found.score.chunk(together), strict=True):
                best = best.keep(*own)
        if search.diagnosis.has_repairs or not exact or kink:
            freed = search.carried_on(batch, best.delta).delta
            best = best.keep(freed, batch.judge(freed))
        names = (" and ".join(switch.gate.name for switch in route) for route in routes)
        leader.offer(rows, best, [ACROSS + name for name in names])

    def _from_starts(
        self, batch: Batch, leader: Leader, inputs: Tensor, more: Sequence[Tensor] = ()
    ) -> None:
        rows = _where(leader.open)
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
        near = leader.is_near(rows, best.score)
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
            rows = _where(leader.open)
            if len(rows):
                methods = [f"{leader.methods[row]}, then {name}" for row in rows.tolist()]
                leader.offer(rows, way(batch.select(rows), leader.delta[rows]), methods)


def _kind(route: Route) -> tuple[bool, bool]:
    """Return what decides how a far side is searched: whether its switch is exact, and a kink."""
    return route[0].exact, route[0].gate.kind == "kink"


def _where(marks: Tensor) -> Tensor:
    return torch.nonzero(marks)[:, 0]

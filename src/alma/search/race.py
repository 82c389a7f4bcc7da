"""Climb every candidate briefly, keep each input's better half, and double the steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients.branches import Branches
from alma.gradients.switches import Route
from alma.problem.problem import WON
from alma.rows import marked
from alma.search.batch import Batch, PerInput
from alma.search.best import CLEAR_LEAD, Best, Leader
from alma.search.climb import Climb
from alma.search.losses import Method
from alma.search.steppers import Optimizer
from alma.search.switches.crossing import HeldSteps, Plane, along_routes

_FIRST_ROUND, _MIDDLE_ROUNDS = 0.5, 0.15
"""The shares of the steps for the first round, and for all the middle rounds together. The last
candidate left gets the rest."""
_MOST_CANDIDATES = 16
_CARRYING_ON = 0.7
"""A factor on the size of the steps after the first round."""
_EARLY = 2 / 3
"""How far through the last climb the best gain is noted. The `converged` check compares that with
the final gain."""
_BEYOND_LUCK = 0.5
"""The relative gain over a plain climb that a candidate needs before its result is credited to
activating one unit of a wide layer. Two random starts can differ by less than this by chance."""


@dataclass(frozen=True)
class Candidate:
    """A point for each of some rows of a batch, and how to climb from there."""

    name: str
    method: Method
    rows: Tensor
    best: Best
    fresh: bool = True
    route: Route = ()
    """The switches that it has crossed."""
    plane: Plane | None = None
    """A linear boundary to stay beyond, for a switch with no single margin to read."""

    @property
    def holds_route(self) -> bool:
        # Crossing back over a jump loses the gain at once, so a jump is held in every round. A kink
        # is continuous, and needs holding only in the first climb.
        exact = bool(self.route) and all(switch.exact for switch in self.route)
        return exact and (self.fresh or any(switch.branch.kind == "jump" for switch in self.route))

    def select(self, places: Tensor) -> "Candidate":
        plane = self.plane and self.plane.select(places)
        return replace(self, rows=self.rows[places], best=self.best.select(places), plane=plane)


class Round(NamedTuple):
    candidates: int
    """How many candidates of each input take part."""
    steps: float
    """What each of those may cost."""


def most_candidates(budget: float, shortest: float) -> int:
    """Return how many can each have a first climb of `shortest` steps."""
    return min(max(int(_FIRST_ROUND * budget / shortest), 1), _MOST_CANDIDATES)


def rounds_for(budget: float, candidates: int) -> list[Round]:
    if candidates == 1:
        return [Round(1, budget)]
    halves = [math.ceil(candidates / 2**n) for n in range(1, math.ceil(math.log2(candidates)))]
    rounds = [Round(candidates, _FIRST_ROUND * budget / candidates)]
    rounds += [Round(count, _MIDDLE_ROUNDS * budget / len(halves) / count) for count in halves]
    return [*rounds, Round(1, budget - sum(count * steps for count, steps in rounds))]


class Race:
    """No row's result depends on another row, and no pass has more rows than `batch`."""

    def __init__(self, batch: Batch, leader: Leader, branches: Branches | None = None) -> None:
        self.batch, self.leader, self.branches = batch, leader, branches
        self.running: tuple[Climb, list[Candidate]] | None = None
        """The climb that is under way, and whose rows it has."""
        self._finished: list[Candidate] = []
        self._early = leader.best.gain

    def run(
        self, entered: list[Candidate], later: list[Candidate], rounds: Sequence[Round]
    ) -> Tensor:
        """Run the rounds, and return each row's best gain at `_EARLY` of the last climb.

        The results go to `leader`. The `later` candidates join after the first round.
        """
        *heats, final = rounds
        for candidate in later:
            self.leader.offer(candidate.rows, candidate.best, candidate.name)
        for number, (_, steps) in enumerate(heats):
            climbed = list(self._climbed(entered, steps, number))
            if number == 0:
                climbed = list(_named_by_merit(climbed, self.leader.best.gain))
            for candidate in climbed:
                self.leader.offer(candidate.rows, candidate.best, candidate.name)
            entered = self._leading(climbed + later * (number == 0), rounds[number + 1].candidates)
        self._early = self.leader.best.gain.clone()
        for candidate in self._climbed(entered, final.steps, len(heats), _EARLY):
            self.leader.offer(candidate.rows, candidate.best, candidate.name)
        return self._early

    def settle(self) -> None:
        """After an interrupt, offer the leader what the race had found since its last round."""
        for candidate in self._finished:
            self.leader.offer(candidate.rows, candidate.best, candidate.name)
        if self.running:
            climb, candidates = self.running
            for candidate in _with_points(candidates, climb.judged()):
                self.leader.offer(candidate.rows, candidate.best, candidate.name)

    def _climbed(
        self, entered: list[Candidate], steps: float, label: int, pause: float = 0.0
    ) -> list[Candidate]:
        self._finished = []
        for candidates in _packed(entered, len(self.batch.region.low)):
            climb = self._climb(candidates, steps, label)
            self.running = climb, candidates
            if pause > 0:
                rows = torch.cat([candidate.rows for candidate in candidates])
                gain = climb.early_gain(int(pause * climb.steps)).to(self._early)
                self._early[rows] = self._early[rows].maximum(gain)
            self._finished += _with_points(candidates, climb.run())
        self.running = None
        return self._finished

    def _climb(self, candidates: list[Candidate], cost: float, label: int) -> Climb:
        first, costs = candidates[0], self.batch.costs
        method, size = first.method, 1.0 if first.fresh else _CARRYING_ON
        part = self.batch.select(torch.cat([candidate.rows for candidate in candidates]))
        deltas, gains = zip(*((c.best.delta, c.best.gain) for c in candidates), strict=True)
        start = Best(torch.empty_like(part.region.low).copy_(torch.cat(deltas)), torch.cat(gains))
        part = part.within(part.region.settled_on(start.delta))
        widths = [torch.full_like(c.best.gain, c.method.width) for c in candidates]
        optimizer: Optimizer = method.loss.optimizer(size)
        each = costs.slope
        if first.plane:
            optimizer = HeldSteps(Plane.joined([c.plane for c in candidates if c.plane]), size)
        elif first.holds_route:
            assert self.branches is not None and isinstance(part, PerInput)
            routes = [c.route for c in candidates for _ in range(len(c.rows))]
            optimizer = HeldSteps(along_routes(self.branches, routes, part), size)
            each += self._holding_cost(first)
        relaxed, opening = method.relaxed and first.fresh, method.opening and first.fresh
        steps = max(round((cost - costs.judge) / each), 1)
        return Climb(
            part, method.loss, optimizer, start, steps, torch.cat(widths), label, relaxed, opening
        )

    def _holding_cost(self, candidate: Candidate) -> float:
        assert self.branches is not None
        return self.branches.share_to([switch.branch for switch in candidate.route])

    def _leading(self, candidates: list[Candidate], count: int) -> list[Candidate]:
        """Keep each row's best `count`, unless it has crossed its threshold."""
        best = self.leader.best.gain
        gains = best.new_full((len(candidates), len(best)), math.nan)
        for own, candidate in zip(gains, candidates, strict=True):
            own[candidate.rows] = candidate.best.gain.to(own).clamp(min=-1e30)
        order = gains.nan_to_num(-math.inf).argsort(dim=0, descending=True, stable=True)
        kept = order.argsort(dim=0) < count
        if self.batch.stops:
            kept &= best < WON
        pairs = zip(candidates, kept, strict=True)
        return [candidate.select(marked(own[candidate.rows])) for candidate, own in pairs]


def _packed(candidates: list[Candidate], most: int) -> Iterator[list[Candidate]]:
    """Group the candidates that climb alike, since a few rows take as long as many."""
    groups: dict[object, list[list[Candidate]]] = {}
    for candidate in candidates:
        method, fresh = candidate.method, candidate.fresh
        begins = (method.relaxed, method.opening) if fresh else None
        holds = candidate.route if candidate.holds_route else candidate.plane is not None
        packs = groups.setdefault((method.loss, begins, holds), [[]])
        room = most - sum(len(other.rows) for other in packs[-1])
        places = torch.arange(len(candidate.rows), device=candidate.rows.device)
        if len(places) > room:
            packs[-1] += [candidate.select(places[:room])] if room else []
            packs.append([candidate.select(places[room:])])
        elif len(places):
            packs[-1].append(candidate)
    return (pack for packs in groups.values() for pack in packs if pack)


def _with_points(candidates: list[Candidate], found: Best) -> Iterator[Candidate]:
    first = 0
    for candidate in candidates:
        own = slice(first, first + len(candidate.rows))
        yield replace(candidate, best=found.select(own), fresh=False)
        first = own.stop


def _named_by_merit(candidates: list[Candidate], gains: Tensor) -> Iterator[Candidate]:
    """Credit a switch only on the rows where crossing it clearly beat a plain climb.

    On the other rows, the candidate takes the name of its plain method.
    """
    plain = gains.clone()
    for candidate in candidates:
        if not candidate.route:
            rows = candidate.rows
            plain[rows] = plain[rows].maximum(candidate.best.gain.to(plain))
            yield candidate
    for candidate in candidates:
        if candidate.route:
            rival = plain[candidate.rows]
            lead = CLEAR_LEAD if candidate.route[-1].decides else _BEYOND_LUCK
            leads = candidate.best.gain > rival + lead * rival.abs()
            yield candidate.select(marked(leads))
            yield replace(candidate.select(marked(~leads)), name=candidate.method.name)

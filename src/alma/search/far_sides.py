"""Choose for each input the switches that it gains most by crossing, and search beyond them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients import Diagnosis
from alma.gradients.gates import Gates
from alma.gradients.switches import Route
from alma.rows import marked
from alma.search.batch import PerInput
from alma.search.combining import combined
from alma.search.crossing import Crossing, Threshold, along_routes, climb_held
from alma.search.leader import Leader
from alma.search.optimizers import Best
from alma.search.search import Search

ACROSS = "across "
"""Begins the method of an input whose worst case lies beyond a switch."""
_WORTH_FOLLOWING = 0.7
"""Behind a repair, waking one channel of a wide layer must at once gain this share of the best."""
_ROUTES_EACH = 2
"""How many far sides each input searches besides a `combined` one: the best on arrival."""

Table = Sequence[Sequence[Route]]
"""Ranks × rows."""
Parts = Callable[[PerInput, Tensor], Iterator[tuple[Tensor, Search, PerInput]]]
"""Splits a batch by the search that suits each row at a perturbation."""


class _Kind(NamedTuple):
    """What decides how a far side is searched."""

    exact: bool
    kink: bool
    smooth: bool
    """Whether the route decides all that the usual diagnosis repairs, so no surrogate is needed."""


@dataclass(frozen=True)
class FarSides:
    """No pass has more than `at_once` rows."""

    gates: Gates
    usual: Diagnosis
    parts: Parts
    steps: int
    at_once: int

    def search(
        self, batch: PerInput, rows: Tensor, leader: Leader, crossed: dict[Route, Crossing]
    ) -> None:
        """Offer `leader` what lies beyond each route for `batch`, which holds these of its rows."""
        routes, arrived, gains = self._chosen(batch, leader.gain[rows], crossed)
        # A route that adds a switch waits for the first one's result, and starts from that too.
        firsts = [{*route} for route in routes[0]]
        adds = [[not firsts[row].issuperset(r) for row, r in enumerate(rank)] for rank in routes]
        waits = torch.tensor(adds, device=gains.device)
        for now in (~waits, waits):
            due = gains.where(now, -math.inf)
            found = self._searched(batch, routes, arrived, due, leader.delta[rows])
            for delta, gain, rank in zip(found.delta, found.score, routes, strict=True):
                leader.offer(rows, Best(delta, gain), [*map(_method, rank)])

    def _chosen(
        self, batch: PerInput, best: Tensor, crossed: dict[Route, Crossing]
    ) -> tuple[Table, Crossing, Tensor]:
        """Return ranks × rows: the routes to search, the ways over them, and the gains there."""
        routes, arrivals = list(crossed), _arrivals(batch, best, crossed)
        ranked = arrivals.sort(dim=0, descending=True, stable=True)
        gains, taken = (tensor[:_ROUTES_EACH] for tensor in ranked)
        grown, crossing, gain = combined(self.gates, batch, routes, arrivals)
        places = taken, torch.arange(len(best), device=taken.device)
        stacked = (torch.stack(ways)[places] for ways in zip(*crossed.values(), strict=True))
        arrived = (
            torch.cat([ways, way[None]]) for ways, way in zip(stacked, crossing, strict=True)
        )
        table = [[routes[number] for number in numbers] for numbers in taken.tolist()]
        return [*table, grown], Crossing(*arrived), torch.cat([gains, gain[None]])

    def _searched(
        self, batch: PerInput, routes: Table, arrived: Crossing, gains: Tensor, near: Tensor
    ) -> Best:
        """Return ranks × rows: the best beyond each route whose gain on arrival is not −∞."""
        found = Best(arrived.delta.clone(), gains.clone())
        for ranks, own in self._batches(routes, gains > -math.inf):
            for some, search, part in self.parts(batch.select(own), arrived.delta[ranks, own]):
                places = ranks[some], own[some]
                each = [routes[rank][row] for rank, row in torch.stack(places, 1).tolist()]
                crossing = Crossing(*(tensor[places] for tensor in arrived))
                best = self._beyond(search, part, each, crossing, near[own[some]])
                found.delta[places], found.score[places] = best.delta, best.score
        return found

    def _batches(self, routes: Table, worth: Tensor) -> Iterator[Tensor]:
        """Yield the ranks and the rows to search together."""
        # A few rows take as long as many, so all the routes of one kind share their batches.
        places = torch.nonzero(worth)
        kinds = [self._kind(routes[rank][row]) for rank, row in places.tolist()]
        for kind in sorted({*kinds}):
            yield from places[[each == kind for each in kinds]].T.split(self.at_once, dim=1)

    def _beyond(
        self, search: Search, batch: PerInput, routes: list[Route], crossing: Crossing, near: Tensor
    ) -> Best:
        exact, kink, smooth = self._kind(routes[0])
        # The best point on the near side shows which way the rest of the model is most sensitive.
        starts = [crossing.delta] if batch.region.max_changed else [crossing.delta, near]
        best = Best(crossing.delta, batch.judge(crossing.delta))
        together = len(starts) if exact and 2 * len(routes) <= self.at_once else 1
        part = batch.select(torch.arange(len(routes), device=near.device).repeat(together))
        guide = (
            along_routes(self.gates, routes * together, part)
            if exact
            else Threshold.before(part, crossing.delta, crossing.normal)
        )
        loss, steps = search.losses[0], self.steps
        if smooth and search.diagnosis.repaired == self.usual.repaired:
            loss = replace(loss, repaired=False)
        elif search.diagnosis.has_repairs:  # the run with surrogates that follows does the rest
            steps //= 2
        for start in torch.cat(starts).split(len(part.inputs)):
            found = climb_held(part, loss, guide, start, steps)
            for own in zip(found.delta.chunk(together), found.score.chunk(together), strict=True):
                best = best.keep(*own)
        if search.diagnosis.has_repairs or not exact or kink:
            freed = search.carried_on(batch, best.delta).delta
            best = best.keep(freed, batch.judge(freed))
        return best

    def _kind(self, route: Route) -> _Kind:
        gates, usual = [switch.gate for switch in route if switch.exact], self.usual
        decided = {gate.address.key for gate in gates if gate.chooses or gate.units == 1}
        smooth = usual.own_gradient_runs and bool(usual.repaired) and usual.repaired <= decided
        return _Kind(route[0].exact, route[0].gate.kind == "kink", smooth)


def _arrivals(batch: PerInput, best: Tensor, crossed: dict[Route, Crossing]) -> Tensor:
    """Return routes × rows: the gain on the far side, or −∞ where that deserves no search."""
    routes, gains = list(crossed), best.new_full((len(crossed), len(best)), -math.inf)
    for own, crossing in zip(gains, crossed.values(), strict=True):
        if len(over := marked(crossing.over)):
            own[over] = batch.select(over).judge(crossing.delta[over])
    if batch.diagnosis.has_repairs:  # surrogates have tried a wide layer's units already
        minor = [number for number, route in enumerate(routes) if not route[-1].decides]
        for number in (number for number in minor if not routes[number][-1].exact):
            gains[number, gains[number] < _WORTH_FOLLOWING * best] = -math.inf
        gains[minor] = gains[minor].where(gains[minor] >= gains.amax(0), -math.inf)
    return gains


def _method(route: Route) -> str:
    return ACROSS + " and ".join(dict.fromkeys(switch.gate.name for switch in route))

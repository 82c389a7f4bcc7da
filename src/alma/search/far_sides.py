"""Choose for each input the switches that it gains most by crossing, and search beyond them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.gradients.gates import Gates
from alma.gradients.switches import Route
from alma.rows import marked
from alma.search.batch import PerInput
from alma.search.crossing import Crossing, Threshold, along_routes, climb_held
from alma.search.leader import Leader
from alma.search.optimizers import Best
from alma.search.search import Search

ACROSS = "across "
"""Begins the method of an input whose worst case lies beyond a switch."""
_WORTH_FOLLOWING = 0.7
"""Behind a repair, waking one channel of a wide layer must at once gain this share of the best."""
_ROUTES_EACH = 2
"""How many far sides each input searches: those where it gains most on arrival."""

Parts = Callable[[PerInput, Tensor], Iterator[tuple[Tensor, Search, PerInput]]]
"""Splits a batch by the search that suits each row at a perturbation."""


@dataclass(frozen=True)
class FarSides:
    """No pass has more than `at_once` rows."""

    gates: Gates
    parts: Parts
    steps: int
    at_once: int

    def search(
        self, batch: PerInput, rows: Tensor, leader: Leader, crossed: dict[Route, Crossing]
    ) -> None:
        """Offer `leader` what lies beyond each route for `batch`, which holds these of its rows."""
        routes, near = list(crossed), leader.delta[rows]
        arrivals = _arrivals(batch, leader.gain[rows], crossed)
        ranked = arrivals.sort(dim=0, descending=True, stable=True)
        gains, taken = (tensor[:_ROUTES_EACH] for tensor in ranked)
        stacked = Crossing(*map(torch.stack, zip(*crossed.values(), strict=True)))
        deltas = near.new_zeros(len(gains), *near.shape)
        for ranks, own in self._batches(routes, taken, gains > -math.inf):
            numbers = taken[ranks, own]
            for some, search, part in self.parts(batch.select(own), stacked.delta[numbers, own]):
                arrived = Crossing(*(tensor[numbers[some], own[some]] for tensor in stacked))
                each = [routes[number] for number in numbers[some].tolist()]
                best = self._beyond(search, part, each, arrived, near[own[some]])
                places = ranks[some], own[some]
                deltas[places], gains[places] = best.delta, best.score
        names = [ACROSS + " and ".join(switch.gate.name for switch in route) for route in routes]
        for delta, gain, numbers in zip(deltas, gains, taken, strict=True):
            leader.offer(rows, Best(delta, gain), [names[number] for number in numbers.tolist()])

    def _batches(self, routes: Sequence[Route], taken: Tensor, worth: Tensor) -> Iterator[Tensor]:
        """From two tables of ranks × rows, yield the ranks and the rows to search together."""
        # A few rows take as long as many, so all the routes of one kind share their batches.
        kinds = [_kind(route) for route in routes]
        for kind in sorted({*kinds}):
            alike = torch.tensor([each == kind for each in kinds], device=taken.device)
            if len(places := torch.nonzero(worth & alike[taken])):
                yield from places.T.split(self.at_once, dim=1)

    def _beyond(
        self, search: Search, batch: PerInput, routes: list[Route], crossing: Crossing, near: Tensor
    ) -> Best:
        exact, kink = _kind(routes[0])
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
        # Behind a repair, the run with surrogates that follows does the rest.
        steps = self.steps // 2 if search.diagnosis.has_repairs else self.steps
        for start in torch.cat(starts).split(len(part.inputs)):
            found = climb_held(part, search.losses[0], guide, start, steps)
            for own in zip(found.delta.chunk(together), found.score.chunk(together), strict=True):
                best = best.keep(*own)
        if search.diagnosis.has_repairs or not exact or kink:
            freed = search.carried_on(batch, best.delta).delta
            best = best.keep(freed, batch.judge(freed))
        return best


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


def _kind(route: Route) -> tuple[bool, bool]:
    """Return what decides how a far side is searched: whether its switch is exact, and a kink."""
    return route[0].exact, route[0].gate.kind == "kink"

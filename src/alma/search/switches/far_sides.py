"""Push each input over the switches, and choose the crossings that raise its gain most.

A *far side* is a start for the race that lies just beyond one or more switches.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from alma.gradients.switches import Route
from alma.rows import marked
from alma.search.batch import PerInput
from alma.search.best import Best
from alma.search.switches.crossing import cross
from alma.search.switches.routes import Routes

_MOST_PASSES = 8
"""The most passes for pushing an input over a switch. A linear margin needs only two."""
_CLEAR_GAIN = 0.005
"""The relative gain that flipping one more switch must add, for it to join a combination."""


class Arrival(NamedTuple):
    """For each row: the switches to flip, the point that flips them, and the margin's gradient.

    The gain is −∞ where the row could not flip them.
    """

    routes: list[Route]
    best: Best
    normal: Tensor


@dataclass(frozen=True)
class FarSide:
    route: Route
    rows: Tensor
    best: Best
    normal: Tensor


class FarSides:
    """Tries each route on every input of `batch`, singly and then in combinations.

    That costs each input the same, and at most `allowed` steps.
    """

    def __init__(self, found: Routes, batch: PerInput, allowed: float) -> None:
        self._branches, self._batch, self._allowed = found.branches, batch, allowed
        self.cost = 0.0
        self.unexplored = list[str]()
        share = self._branches.share_to(
            [switch.branch for route in found.routes for switch in route]
        )
        # Each route is crossed by itself, and then in a combination.
        each = allowed / (2 * len(found.routes)) - batch.costs.judge
        self._passes = min(max(int(each / share), 2), _MOST_PASSES)
        self._each = self._passes * share + batch.costs.judge
        self._singly: dict[Route, Arrival] = {}
        for route in found.routes:
            if self._affords():
                self._singly[route] = self._arrival([route] * len(batch.inputs))
            elif route[-1].decides:
                self.unexplored.append(route[-1].branch.name)
        self._arrivals = [*self._singly.values(), *self._combined()]

    @property
    def reachable(self) -> dict[str, int]:
        """Count for each decision the inputs that can be pushed over it."""
        over: dict[str, Tensor] = {}
        for route, arrival in self._singly.items():
            if route[-1].decides:
                name, crossed = route[-1].branch.name, arrival.best.gain > -math.inf
                over[name] = over.get(name, crossed) | crossed
        return {name: int(marks.sum()) for name, marks in over.items() if marks.any()}

    def ranked(self, count: int) -> Iterator[tuple[int, FarSide]]:
        """Yield each input's `count` crossings with the most gain, grouped by rank and route."""
        if not self._arrivals:
            return
        gains = torch.stack([arrival.best.gain for arrival in self._arrivals])
        ranks = gains.argsort(dim=0, descending=True, stable=True).argsort(dim=0)
        for arrival, own in zip(self._arrivals, ranks, strict=True):
            places: dict[tuple[int, Route], list[int]] = {}
            kept = marked((own < count) & (arrival.best.gain > -math.inf))
            for row, rank in zip(kept.tolist(), own[kept].tolist(), strict=True):
                places.setdefault((rank, arrival.routes[row]), []).append(row)
            for (rank, route), listed in places.items():
                rows = kept.new_tensor(listed)
                yield rank, FarSide(route, rows, arrival.best.select(rows), arrival.normal[rows])

    def passed_over(self, kept: Sequence[FarSide]) -> list[str]:
        """Name the switches that some input can flip, but that none of its `kept` starts flips."""
        names = []
        for route, arrival in self._singly.items():
            left = arrival.best.gain > -math.inf
            for side in kept:
                if route[-1] in side.route:
                    left[side.rows] = False
            if route[-1].decides and left.any():
                names.append(route[-1].branch.name)
        return names

    def _affords(self) -> bool:
        """Pay for one more crossing, if the steps suffice."""
        if self.cost + self._each > self._allowed:
            return False
        self.cost += self._each
        return True

    def _arrival(self, routes: list[Route]) -> Arrival:
        """Cross each row's route. A row whose route is empty stays where it is."""
        batch, best = self._batch, Best.unjudged(torch.zeros_like(self._batch.inputs))
        normal = torch.zeros_like(best.delta)
        rows = best.gain.new_tensor([row for row, route in enumerate(routes) if route]).long()
        if len(rows):
            own = [route for route in routes if route]
            crossing = cross(self._branches, own, batch.select(rows), self._passes)
            best.delta[rows], normal[rows] = crossing.delta, crossing.normal
            rows, last = rows[crossing.over], [own[row][-1] for row in crossing.on_the_way.tolist()]
            if self._passes < _MOST_PASSES:
                self.unexplored += [switch.branch.name for switch in last if switch.decides][:1]
        if len(rows):
            best.gain[rows] = batch.select(rows).judge(best.delta[rows]).to(best.gain)
        return Arrival(routes, best, normal)

    def _combined(self) -> Iterator[Arrival]:
        """Cross all the switches at once, and then as many as each raise the gain on arrival."""
        exact = {r: a for r, a in self._singly.items() if all(switch.exact for switch in r)}
        if len(exact) < 2:
            return
        gains = torch.stack([arrival.best.gain for arrival in exact.values()])
        gain, first = gains.max(0)
        routes, crossed = list(exact), (gains > -math.inf).tolist()
        grown = [routes[number] for number in first.tolist()]
        if self._affords():
            every = list(grown)
            for route, over in zip(routes, crossed, strict=True):
                every = [
                    _extended(own, route, o) or own for own, o in zip(every, over, strict=True)
                ]
            pairs = zip(every, grown, strict=True)
            yield self._arrival([whole if whole != own else () for whole, own in pairs])
        best = Best.unjudged(torch.zeros_like(self._batch.inputs))
        normal = torch.zeros_like(best.delta)
        for route, over in zip(routes, crossed, strict=True) if len(routes) > 2 else ():
            if not self._affords():
                break
            longer = [_extended(own, route, o) for own, o in zip(grown, over, strict=True)]
            arrival = self._arrival(longer)
            rows = marked(arrival.best.gain > gain + _CLEAR_GAIN * gain.abs())
            best.delta[rows], normal[rows] = arrival.best.delta[rows], arrival.normal[rows]
            best.gain[rows] = gain[rows] = arrival.best.gain[rows]
            for row in rows.tolist():
                grown[row] = longer[row]
        yield Arrival(grown, best, normal)


def _extended(route: Route, more: Route, reachable: bool) -> Route:
    """Return `route` with the switches that it lacks, or nothing if none can be added."""
    chosen = {switch.branch.address for switch in route if switch.branch.chooses}
    new = tuple(s for s in more if s not in route and s.branch.address not in chosen)
    return route + new if new and reachable else ()

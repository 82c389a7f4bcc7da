"""Where a race's candidates come from."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from alma.gradients.switches import Route
from alma.problem.goals.goal import Goal
from alma.rows import marked, spread
from alma.search.batch import Batch
from alma.search.best import Best
from alma.search.losses import Method
from alma.search.race import Candidate
from alma.search.switches.crossing import Plane
from alma.search.switches.far_sides import FarSide

ACROSS = "across "
"""The prefix of a method's name, where an input's worst case was found beyond a switch."""


def random_starts(
    batch: Batch, rows: Tensor, methods: Sequence[Method], count: int, goal: Goal
) -> list[Candidate]:
    """Return `count` random starts, given to the methods in turn. `batch` holds the `rows`.

    Every second start is the opposite of the one before it, since δ and −δ tend to climb to
    different maxima.
    """
    region, candidates = batch.region, []
    for number, method in zip(range(count), itertools.cycle(methods), strict=False):
        start = region.at_full_budget(batch.noise("start", number // 2))
        if number % 2:
            start = region.mirror(start)
        if number == 0 and not goal.rewards_distortion:
            start = region.shrunk(start, 0.01)  # the gradient at the clean input shows the way
        # A first step on `mean_shift` leads every start to much the same place.
        if number >= 2:
            method = replace(method, opening=False)
        candidates.append(Candidate(method.name, method, rows, Best.unjudged(start)))
    return candidates


def from_point(batch: Batch, rows: Tensor, method: Method, name: str, delta: Tensor) -> Candidate:
    """Carry on from what another search has found. `batch` holds the `rows`."""
    delta = batch.region.legal(delta.to(batch.region.low).expand_as(batch.region.low))
    return Candidate(name, method, rows, Best(delta, batch.judge(delta)), fresh=False)


def from_directions(
    batch: Batch, rows: Tensor, method: Method, directions: Iterable[Tensor], held: bool
) -> Candidate:
    """Take each row's best of some directions and their opposites, each at the full budget.

    With `held`, a jump in the gain on the way to that point is taken for a hidden switch, and the
    candidate gets a `Plane` that keeps its climb beyond the jump.
    """
    best = Best.unjudged(torch.zeros_like(batch.region.low))
    normal = torch.zeros_like(best.delta)
    for direction, sign in itertools.product(directions, (1, -1)):
        start = batch.region.at_full_budget(sign * direction)
        gain = batch.judge(start)
        normal = torch.where(spread(gain > best.gain, normal), sign * direction, normal)
        best = best.keep(start, gain)
    plane = Plane.before(batch, best.delta, best.gain, normal) if held else None
    return Candidate("from a plain pattern", method, rows, best, fresh=False, plane=plane)


def needs_plane(route: Route) -> bool:
    return any(not switch.exact and switch.branch.kind != "kink" for switch in route)


def across(batch: Batch, rows: Tensor, method: Method, side: FarSide) -> Candidate:
    """Search beyond some switches. `batch` holds the `rows`, of which `side` has some."""
    name = ACROSS + " and ".join(dict.fromkeys(switch.branch.name for switch in side.route))
    plane = None
    if needs_plane(side.route):
        plane = Plane.before(batch.select(side.rows), side.best.delta, side.best.gain, side.normal)
    method = replace(method, relaxed=False, opening=False)
    return Candidate(name, method, rows[side.rows], side.best, route=side.route, plane=plane)


def without(candidate: Candidate, rows: Tensor) -> Candidate:
    """Take some rows from a candidate, to make room for another."""
    return candidate.select(marked(~torch.isin(candidate.rows, rows)))

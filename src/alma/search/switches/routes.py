"""The switches that are worth crossing in one model, found on a fixed sample of the inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from alma.errors import tolerating
from alma.gradients import Diagnosis
from alma.gradients.branches import Branches
from alma.gradients.switches import Route, Switch
from alma.model.crops import tiles
from alma.problem.problem import Problem
from alma.rows import generator_for
from alma.search.best import Best
from alma.search.climb import Climb
from alma.search.examination import Sample
from alma.search.losses import Loss
from alma.search.switches.crossing import cross
from alma.search.switches.scouting import Scout

_READING = 0.03
"""The share of the budget for reading every margin, at two steps for each input."""
_MOST_INPUTS = 12
_LOOKED_BEHIND = 4
"""How many of the strongest switches are flipped, to look for others that only then run."""
_SHORT_SEARCH = 3
"""The steps of a quick attack, whose gain is the yardstick for whether a switch matters."""


@dataclass(frozen=True)
class Routes:
    branches: Branches
    routes: list[Route]
    """The strongest first."""
    untested: list[str]
    """The names of decisions that may matter too."""
    shared_ways: list[Tensor]
    """For each of the strongest switches, the sample's mean direction towards flipping it. A
    universal attack tries these as starts."""


def find_routes(
    problem: Problem,
    diagnosis: Diagnosis,
    loss: Loss,
    take: Callable[[int], Sample],
    screen: Sample,
    budget: float,
) -> Routes:
    """Find the switches that matter. `take(n)` loads n inputs.

    If the diagnosis ran on crops (`screen`), the inputs are first cut into tiles, and each switch
    is tested cheaply on the tile that comes nearest to flipping it. The tiles cover the inputs,
    since a unit may be within reach in one corner only. Whole inputs are used only if that finds
    something.
    """
    tracer, affordable = problem.tracer, min(int(_READING * budget / 2), _MOST_INPUTS)

    def scouted(sample: Sample, at_once: int, look_behind: bool) -> Routes:
        gain = cache(partial(_typical_gain, problem, loss, sample.first(1 + (budget > 400))))
        scout = Scout(problem, diagnosis, at_once, gain, budget)
        return _scouted(problem, scout, sample, at_once, look_behind)

    if tracer.ledger.steps_for(screen.inputs[:1]) < 1 and tracer.crop:
        whole = take(max(affordable, 1))
        parts = tiles(whole.inputs, tracer.crop)
        each = len(parts) // len(whole.inputs)
        sample = Sample(parts, [index for index in whole.indices for _ in range(each)])
        with tolerating(RuntimeError, IndexError, ValueError):
            found = scouted(sample, max(each // 2, 2), look_behind=False)
            if not (found.routes or found.untested):
                return found
    at_once = len(screen.inputs)
    return scouted(take(max(affordable, at_once)), at_once, look_behind=True)


def _scouted(
    problem: Problem, scout: Scout, sample: Sample, at_once: int, look_behind: bool
) -> Routes:
    scout.settle_rows(sample.inputs, sample.indices)
    switches = scout.switches(sample.inputs, sample.indices)
    routes: list[Route] = [(switch,) for switch in switches]
    ways = []
    for switch in switches[: _LOOKED_BEHIND * look_behind]:
        beyond, way = _crossed(problem, scout.branches, switch, sample, at_once)
        ways.append(way)
        if beyond.indices and switch.exact and scout.affords_a_look_behind(switch):
            further = scout.switches(beyond.inputs, beyond.indices, layers=False)
            own = switch.branch.address[:2]
            routes += [(switch, each) for each in further if each.branch.address[:2] != own]
    return Routes(scout.branches, routes, scout.untested, ways)


def _crossed(
    problem: Problem, branches: Branches, switch: Switch, sample: Sample, at_once: int
) -> tuple[Sample, Tensor]:
    """Return the perturbed inputs that flip `switch`, and the mean direction that flips it."""
    points, indices, normals = [], [], []
    for first in range(0, len(sample.inputs), at_once):
        rows = slice(first, first + at_once)
        batch = Sample(sample.inputs[rows], sample.indices[rows]).batch(problem)
        delta, over, normal, _ = cross(branches, [(switch,)] * len(batch.inputs), batch, 4)
        points.append((batch.inputs + delta)[over].contiguous())
        indices += [index for index, o in zip(batch.indices, over.tolist(), strict=True) if o]
        normals.append(batch.region.norm.rescaled(normal))
    beyond = Sample(torch.cat(points), indices).first(at_once)
    return beyond, torch.cat(normals).mean(0)


def _typical_gain(problem: Problem, loss: Loss, sample: Sample) -> float:
    """Return what a short search does to the score, in the goal's own unit."""
    batch, goal = sample.batch(problem), problem.goal
    start = Best.unjudged(batch.region.random(generator_for("short search")))
    widths = start.delta.new_ones(len(start.delta))
    delta = Climb(batch, loss, loss.optimizer(1), start, _SHORT_SEARCH, widths, 0).run().delta
    clean = problem.clean(batch.inputs, batch.indices, batch.indices, goal.wanted)
    with torch.no_grad():
        wanted = problem.reading(goal.wanted, clean)
        trace = clean.tracer.trace(batch.inputs + delta, wanted, clean.seeds)
    return float(goal.gain(goal.score(trace, clean), clean.score).abs().mean())

"""What a short look at a fixed sample of the inputs teaches about all of them."""

import torch
from torch import Tensor

from alma.gradients.switches import Route, Switch
from alma.results import Blocker
from alma.rows import evenly_spaced
from alma.search import smoothing
from alma.search.batch import PerInput
from alma.search.crossing import cross
from alma.search.scouting import Scout, pairs_of
from alma.search.search import Search

_STEPS = 8
"""About one run on a smooth model, which gives the scale of the damage."""
_LONGER = 48
"""An averaged gradient needs many draws before it can be seen to beat the true one."""
_LEARNT = 2
"""How many results become starts. Each costs every input two passes."""
_MOST_ROUTES = 24
"""Each costs every input a short climb. The checks name what is left out."""
_MOST_COMBINED = 4
"""How many of the strongest switches are also tried in pairs, and looked behind."""
_UNLOCATED = Blocker("misleading", "a step that alma could not find", "", "", False)


class Pilot:
    def __init__(self, search: Search, inputs: Tensor, indices: list[int]) -> None:
        self._search, self._inputs, self._indices = search, inputs, indices
        few = evenly_spaced(len(inputs), search.at_once)
        batch = search.batch(inputs[few], [indices[row] for row in few])
        found = search.briefly(batch, _STEPS).delta
        averaged = self._averaged(batch, found)
        self.misled, found = averaged is not None, found if averaged is None else averaged
        worth = _LEARNT if search.settings.budget > 2 * _STEPS else 0  # or they would be the attack
        best = batch.judge(found).argsort(descending=True, stable=True)[:worth].tolist()
        self.starts = {batch.indices[row]: found[row] for row in best}
        """What worked best on the sample, by the number of the input."""
        self.far_starts: list[Tensor] = []
        """The ways over the switches that suit the sample as a whole."""
        self.blockers = [_UNLOCATED] if self.misled else []
        scout = Scout(search.problem, search.diagnosis, search.at_once, _gain(batch, found))
        scout.settle_rows(inputs, indices)
        self.gates = scout.gates
        switches = _strongest(scout.switches(inputs, indices))
        routes: list[Route] = [(switch,) for switch in switches]
        for switch in switches[:_MOST_COMBINED]:
            routes += [(switch, further) for further in self._behind(scout, switch)]
        routes += pairs_of(switches[:_MOST_COMBINED])
        self.routes, self.left_out = routes[:_MOST_ROUTES], routes[_MOST_ROUTES:]

    def _averaged(self, batch: PerInput, found: Tensor) -> Tensor | None:
        """Return what an averaged gradient finds, if it does much better than the true one."""
        loss, seed = self._search.losses[0], self._search.settings.seed
        if loss.repaired or batch.noisy or not smoothing.is_erratic(batch, loss, found):
            return None
        plain = batch.judge(self._search.briefly(batch, _LONGER).delta).mean()
        better = smoothing.averaged(batch, loss, _LONGER, seed)
        return better.delta if better.score.mean() > plain + 0.2 * plain.abs() else None

    def _behind(self, scout: Scout, switch: Switch) -> list[Switch]:
        """Cross a switch on the sample, and find the switches that matter only on its far side."""
        points, indices, normals = [], [], []
        for first in range(0, len(self._inputs), self._search.at_once):
            rows = slice(first, first + self._search.at_once)
            batch = self._search.batch(self._inputs[rows], self._indices[rows])
            delta, over, normal = cross(self.gates, [(switch,)] * len(batch.inputs), batch)
            points.append((batch.inputs + delta)[over].contiguous())
            indices += [index for index, o in zip(batch.indices, over.tolist(), strict=True) if o]
            normals.append(batch.region.norm.rescaled(normal))
        self.far_starts.append(torch.cat(normals).mean(0))
        if not (indices and switch.exact):
            return []
        further = _strongest(scout.switches(torch.cat(points), indices))
        return [each for each in further if each.gate.address[:2] != switch.gate.address[:2]]


def _strongest(found: list[tuple[float, Switch]]) -> list[Switch]:
    return [switch for _, switch in sorted(found, key=lambda pair: -pair[0])]


@torch.no_grad()
def _gain(batch: PerInput, delta: Tensor) -> float:
    """Return the typical size of what `delta` does to the score, in the goal's own unit."""
    problem, goal = batch.problem, batch.problem.goal
    clean = problem.clean(batch.inputs, batch.indices, batch.indices, goal.wanted)
    wanted = problem.reading(goal.wanted, clean)
    trace = clean.tracer.trace(batch.inputs + delta, wanted, clean.seeds)
    return float(goal.gain(goal.score(trace, clean), clean.score).abs().median())

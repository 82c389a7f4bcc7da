"""Find the switches that matter, on a fixed sample of the inputs.

A switch is a *decision*, such as a comparison or a router's choice, or else an inactive unit of a
wide layer. It matters if a legal change could reach it, and forcing it over moves the goal's score
by a fair share of what a short search does. Most inactive units fail one test or the other.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.gradients import Diagnosis, Relaxation
from alma.gradients.branches import Address, Branch, Branches, MarginRange
from alma.gradients.repair import Watcher
from alma.gradients.switches import Switch, lead_along
from alma.gradients.trials import failures_as_none
from alma.problem.problem import Problem
from alma.rows import generator_for, row_sum

_RIVALS = 0.25
"""A switch matters by itself if flipping it moves the score by over this share of what a short
search does."""
_TOGETHER = 0.025
"""Decisions that are each below `_RIVALS` still matter if their effects add up to over this share
of what a short search does."""
_FOR_DECISIONS, _FOR_LAYERS = 0.25, 0.03
"""The shares of the whole budget for testing decisions, and for the inactive units of layers."""
_MOST_FOR_LAYERS = 96
"""The most tests of inactive units. A deep model has many, so the most promising go first."""
_TEST = 2.5
"""The most steps that testing one switch costs."""
_NARROW = 4
"""An operation with at most this many units counts as a decision, and not as a layer. It is tested
however far the sample lies from its threshold, since another input may lie right at it."""
_MOST_OPTIONS = 32
"""The most options of one choice that are tested. A repaired choice with more options, or at more
positions, is taken for a quantiser, and is mostly left to its surrogate gradient."""
_FEW_POSITIONS = 64
"""Where a choice is made at more positions than this, only the options that no position picks are
tested. The gradient already reflects the others."""
_KINKS_TRIED = 4
"""How many inactive units of a wide layer are tested. Each costs two passes, and few matter."""
_OPTIMISM = 1.25
"""A factor on the linear estimate of how far a margin can move, since several steps get further."""


@dataclass(frozen=True)
class _Candidates:
    """Possible switches at one branch. Tensors have one entry for each, and the best come first."""

    branch: Branch
    units: Tensor
    rows: Tensor
    """The row of the sample to try each on."""
    distance: Tensor
    luck: Tensor
    """How much nearer to flipping an input outside the sample may be than the row in `rows`."""
    bound: float
    positions: int
    promise: float

    @property
    def decides(self) -> bool:
        return self.promise == math.inf

    def rank(self) -> tuple[bool, bool, float]:
        """Order the tests: decisions, then single units, then convolution channels.

        A channel sees little of the input at each position, so its `promise` tends to be too high.
        """
        return not self.decides, self.positions > 1, -self.promise


class Scout:
    """Finds the switches that are within reach, and tests what flipping each does to the score.

    No pass has more than `at_once` rows. `gain` returns what a short search gains, and is called
    only if that is needed.
    """

    def __init__(
        self,
        problem: Problem,
        diagnosis: Diagnosis,
        at_once: int,
        gain: Callable[[], float],
        budget: float,
    ) -> None:
        self._problem, self._diagnosis, self._at_once = problem, diagnosis, at_once
        self._gain, self._whole, self._budget = gain, problem.goal.wanted.output, budget
        self.branches = Branches(
            problem.tracer, diagnosis, self._whole, diagnosis.measured.irregular
        )
        self.untested: list[str] = []
        """The decisions that the budget did not suffice for."""
        self._taken: set[Address] = set()
        self._spent = 0.0

    def affords_a_look_behind(self, switch: Switch) -> bool:
        """Reserve the steps to look for more switches with `switch` flipped, if they suffice."""
        share, cost = _FOR_DECISIONS if switch.decides else _FOR_LAYERS, 2 * self._at_once
        if self._spent + cost > share * self._budget:
            self.untested += [f"the far side of {switch.branch.name}"] * switch.decides
            return False
        self._spent += cost
        return True

    def settle_rows(self, points: Tensor, indices: Sequence[int]) -> None:
        """Run inputs one at a time, unless every branch keeps the rows of a batch apart."""
        if self.branches.alone:
            return
        one = Branches(self._problem.tracer, self._diagnosis, self._whole, False)
        single = one.read(points[:1], indices[:1], False)
        double = self.branches.read(points[[0, -1]], [indices[0], indices[-1]], False)
        doubled = {at: (*(2 * n for n in r.shape[:1]), *r.shape[1:]) for at, r in single.items()}
        if doubled != {at: tuple(reading.shape) for at, reading in double.items()}:
            self.branches = Branches(self._problem.tracer, self._diagnosis, self._whole, True)

    def switches(self, points: Tensor, indices: Sequence[int], layers: bool = True) -> list[Switch]:
        """Return the switches that matter, the strongest first, at branches that had none before.

        Without `layers`, only decisions count, and not the dead units of a wide layer.
        """
        # The noise moves every column, since the few that it might pick say nothing of the rest.
        region = replace(self._problem.threat.around(points, indices), max_changed=None)
        noise = torch.randn(points.shape, generator=generator_for("scouting"))
        clean = self._read(points, indices, True)
        noisy = self._read(points + region.at_full_budget(noise), indices, False)
        new = [at for at in clean if at not in self._taken and at in noisy]
        root = math.sqrt(points[0].numel())
        found = [
            self._candidates(self.branches.known[at], clean[at], noisy[at], root) for at in new
        ]
        effects: dict[Switch, float] = {}
        for each in sorted(filter(None, found), key=_Candidates.rank):
            # In a model with repairs, any small change of a channel flips codes further on. The
            # surrogate gradients already search those, so channels are not tested.
            is_searched = self._diagnosis.has_repairs and each.positions > 1
            if not each.decides and (is_searched or not layers):
                continue
            count = self._affordable(
                each, _TEST * self._problem.tracer.ledger.steps_for(points[:1])
            )
            effects.update(self._tried(each, count, points, indices))
        switches = self._that_matter(effects)
        self._taken.update(switch.branch.address for switch in switches)
        return sorted(switches, key=lambda switch: -effects[switch])

    def _affordable(self, found: _Candidates, cost: float) -> int:
        """Return how many of a branch's candidates to test, at `cost` each, and pay for them."""
        allowed = _FOR_DECISIONS * self._budget
        if not found.decides:
            fewest = min(_KINKS_TRIED * cost, allowed / 2)
            allowed = min(max(_FOR_LAYERS * self._budget, fewest), _MOST_FOR_LAYERS * cost)
        count = min(max(int((allowed - self._spent) / cost), 0), len(found.rows))
        self._spent += count * cost
        if found.decides and count < len(found.rows):
            self.untested.append(found.branch.name)
        return count

    def _that_matter(self, effects: dict[Switch, float]) -> list[Switch]:
        effects = {switch: effect for switch, effect in effects.items() if effect > 0}
        gain = self._gain() if effects else 0.0
        small = {s: e for s, e in effects.items() if s.decides and e <= _RIVALS * gain}
        # An inactive channel of a wide layer counts only if activating it alone beats the short
        # search.
        large = [
            s for s, e in effects.items() if e > (_RIVALS if s.exact or s.decides else 1) * gain
        ]
        return [*large, *small] if sum(small.values()) > _TOGETHER * gain else large

    def _read(
        self, points: Tensor, indices: Sequence[int], weigh: bool
    ) -> dict[Address, MarginRange]:
        """Read the whole sample. A row that misses a branch has NaN there."""
        whole: dict[Address, MarginRange] = {}
        for rows in self.branches.parts(len(points), self._at_once):
            found = failures_as_none(self.branches.read, points[rows], indices[rows], weigh)
            for at, part in (found or {}).items():
                if at not in whole:
                    blank = part.top.new_full((3, len(points), part.top.shape[1]), math.nan)
                    whole[at] = MarginRange(part.shape, part.positions, *blank)
                own = whole[at]
                own.top[rows], own.bottom[rows] = part.top, part.bottom
                own.influence[rows] = part.influence
        return whole

    def _candidates(
        self, branch: Branch, clean: MarginRange, noisy: MarginRange, root: float
    ) -> _Candidates | None:
        off = self._off(branch, clean, noisy)
        if not off.any():
            return None
        top = clean.top.nan_to_num(-math.inf, None, -math.inf)
        distance = -(clean.bottom if branch.kind == "jump" else top).nan_to_num(-math.inf)
        if branch.kind == "jump":
            distance = distance.where(top > 0, -top)
        # Start from the row with the lowest value, so that the shift passes any threshold above it.
        if branch.kind == "number":
            distance = top
        distance, rows = distance.where(off, math.inf).min(0)
        varies = (clean.top - clean.top.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(0, 0, 0)
        # A step along a margin's gradient moves it at most √n times as far as noise does.
        bound = root * (noisy.top - clean.top).square().nanmean(0).sqrt().nan_to_num(0, 0, 0)
        luck = 2 * varies
        if branch.kind == "number":
            distance = torch.maximum(3 * varies, 0.9 * distance.abs())
        decides = branch.units <= _NARROW or branch.kind != "kink"
        luck = distance if branch.units <= _NARROW else luck.minimum(distance)
        beyond = (1.5 * bound + luck - distance).where(off.any(0) & (bound > 0), 0).clamp(min=0)
        influence = clean.influence.square().nanmean(0).sqrt().nan_to_num(0, 0, 0)
        promise = beyond * (influence + 1e-3 * influence.mean() + 1e-12)
        most = min(int((beyond > 0).sum()), _MOST_OPTIONS if decides else _KINKS_TRIED)
        if not most:
            return None
        order = promise.argsort(descending=True, stable=True)[:most]
        units = order[:, None] == torch.arange(branch.units, device=order.device)
        # Every unit is inactive, so also try activating them all together.
        if branch.kind == "kink" and branch.units > 1 and off.all():
            order, units = torch.cat([order[:1], order]), torch.cat([off[:1], units])
        best = math.inf if decides or off.all() else float(promise.max())
        parts = rows[order], distance[order], luck[order]
        return _Candidates(branch, units, *parts, float(bound[order].max()), clean.positions, best)

    def _off(self, branch: Branch, clean: MarginRange, noisy: MarginRange) -> Tensor:
        """Mark the rows and units that have not switched, and whose gradient gives no hint of what
        switching would do."""
        seen, asleep = ~clean.top.isnan(), clean.top < -branch.depth
        dormant = asleep & (asleep == seen).all(0)
        if branch.kind == "number":
            return seen
        if branch.levels_off:
            return asleep & (branch.units * clean.positions <= _NARROW)
        if branch.kind == "kink":
            return asleep if branch.units <= _NARROW else dormant
        repaired = branch.address.key in self._diagnosis.repaired
        if branch.units > _MOST_OPTIONS:
            busy = ((clean.top > 0) != (noisy.top > 0)).any()
            return dormant & (not repaired and not (self._diagnosis.has_repairs and bool(busy)))
        few = clean.positions <= (_MOST_OPTIONS if repaired else _FEW_POSITIONS)
        return clean.bottom < 0 if few else dormant

    def _tried(
        self, found: _Candidates, count: int, points: Tensor, indices: Sequence[int]
    ) -> Iterator[tuple[Switch, float]]:
        """Yield those of the first `count` candidates that are within reach, with their effects."""
        branch = found.branch
        for part in self.branches.parts(count, self._at_once):
            rows, units = found.rows[:count][part], found.units[:count][part]
            own = points[rows], [indices[row] for row in rows.tolist()]
            trials = [(Switch(branch, each, found.bound, False),) for each in units]
            gradient = found.bound * lead_along(self.branches, trials, *own).gradient
            step = self._problem.threat.around(*own).at_full_budget(gradient)
            reach = row_sum(gradient * step)
            shifts = _OPTIMISM * reach + found.luck[:count][part]
            reached = (reach > 0) & (shifts > found.distance[:count][part])
            if not reached.any():
                continue
            forcing: Watcher | None = self.branches.forcing(branch, units * shifts[:, None])
            moved = torch.zeros_like(step)
            if found.positions > 1 and not found.decides:
                # Forcing would activate the channel at every position, which no real change can do.
                # So measure the effect of a real step instead.
                forcing, moved = None, step
            # If the model raises once the switch is flipped, as an assertion does, ignore the
            # switch.
            effects = failures_as_none(self._effects, forcing, moved, *own)
            for row in range(0 if effects is None else len(rows)):
                if reached[row] and effects is not None:
                    exact = branch.kind != "number" and found.positions * int(units[row].sum()) == 1
                    switch = Switch(branch, units[row], float(reach[row]), exact, found.decides)
                    yield switch, float(effects[row])

    def _effects(
        self, forcing: Watcher | None, delta: Tensor, points: Tensor, indices: list[int]
    ) -> Tensor:
        problem, goal = self._problem, self._problem.goal
        clean = problem.clean(points, indices, self.branches.seeds(indices), goal.wanted)
        wanted, exact = problem.reading(goal.wanted, clean), Relaxation.even(points)
        live = (points + delta).requires_grad_()
        trace = self._diagnosis.trace(clean.tracer, live, wanted, clean.seeds, exact, forcing)
        with torch.no_grad():
            return goal.gain(goal.score(trace, clean), clean.score).abs()

"""Choose the candidates of a race, and share each input's steps among them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from alma.gradients import Diagnosis
from alma.gradients.blocker import Blocker
from alma.problem.problem import Problem
from alma.problem.threats.region import Region
from alma.search import proposers
from alma.search.batch import Batch, PerInput
from alma.search.examination import Sample
from alma.search.losses import ALMOST_LINEAR, Method, methods_for
from alma.search.patterns import patterns
from alma.search.race import Candidate, Round, most_candidates, rounds_for
from alma.search.rediagnosis import TESTING, rediagnosed
from alma.search.settings import Settings
from alma.search.switches.crossing import HALVINGS
from alma.search.switches.far_sides import FarSide, FarSides
from alma.search.switches.routes import Routes

_AMPLE = 100
"""The steps per input from which fixed patterns, such as a change of brightness, are tried. Each
multiple of it also pays for one more candidate that starts beyond a switch."""
_FOR_A_PAIR = 24
"""The fewest steps for a race of two: mirrored starts, or a plain and an averaged gradient."""
_MOST_FAR_SIDES = 4
"""The most candidates per input that start beyond a switch. If the steps pay for fewer, the
reachable switches that were left out are reported as unexplored."""
_FOR_CROSSING, _FOR_PATTERNS = 0.5, 0.02
"""The largest shares of the steps for pushing inputs over switches, and for trying patterns."""
UNLOCATED = Blocker("misleading", "a step that alma could not find", "", "", False)


@dataclass
class Entries:
    """Collects the race's candidates for some `rows`, which `batch` holds.

    What it costs to find each candidate is subtracted from `steps`, and the race gets the rest.
    """

    problem: Problem
    settings: Settings
    diagnosis: Diagnosis
    methods: Sequence[Method]
    batch: Batch
    rows: Tensor
    steps: float
    first: list[Candidate] = field(default_factory=list)
    later: list[Candidate] = field(default_factory=list)
    """Candidates that already have a score, and so join the race after its first round."""
    reachable: dict[str, int] = field(default_factory=dict)
    unexplored: list[str] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._far: list[tuple[int, Candidate]] = []
        is_erratic = any(method.loss.averaged for method in self.methods)
        if is_erratic and self.steps < _FOR_A_PAIR:
            # Too few steps to race an averaged gradient against the plain one, so withhold trust.
            self.methods = [method for method in self.methods if not method.loss.averaged]
            self.blockers.append(UNLOCATED)
            is_erratic = False
        self._fewest = 2 if is_erratic else self.methods.count(self.methods[0])
        self._unfinished: Candidate | None = None
        if self.problem.tracer.encoder_only:  # no one of its losses can be left out
            self._fewest = len(self.methods)
        self._ample = self.steps >= _AMPLE

    def add_known(self, name: str, delta: Tensor, unfinished: bool) -> None:
        """Add what another search found. An `unfinished` one is always carried on."""
        candidate = proposers.from_point(self.batch, self.rows, self.methods[0], name, delta)
        self.later.append(candidate)
        self.steps -= self.batch.costs.judge
        self._unfinished = candidate if unfinished else self._unfinished

    def add_patterns(self, more: Sequence[Tensor]) -> None:
        """Add the best of some fixed patterns, such as brightness and contrast, and of `more`.

        They matter most where a part of the model is opaque, since a hidden switch usually tests
        such a global property.
        """
        batch, hidden = self.batch, self.diagnosis.is_hidden
        if not (self._ample or hidden or more):
            return
        inputs = batch.inputs if isinstance(batch, PerInput) else 0 * batch.region.low
        count = max(int(_FOR_PATTERNS * self.steps / (2 * batch.costs.judge)), 2)
        directions = [way[None] for way in more] + list(itertools.islice(patterns(inputs), count))
        held = hidden or bool(more)
        self.later.append(
            proposers.from_directions(batch, self.rows, self.methods[0], directions, held)
        )
        self.steps -= batch.costs.judge * (2 * len(directions) + HALVINGS * held)
        self._fewest = max(self._fewest, 1 if hidden else 2)

    def add_far_sides(self, found: Routes) -> None:
        self.unexplored += found.untested
        if not isinstance(self.batch, PerInput):
            self.reachable = {r[-1].branch.name: 1 for r in found.routes if r[-1].decides}
            return
        if not found.routes:
            return
        sides = FarSides(found, self.batch, _FOR_CROSSING * self.steps)
        affordable = min(1 + int(self.steps / _AMPLE), _MOST_FAR_SIDES)
        ranked = list(sides.ranked(affordable))
        count = min(affordable, 2 * len(found.routes) - 1)
        self.reachable = sides.reachable
        self.unexplored += sides.unexplored
        if affordable < _MOST_FAR_SIDES:
            self.unexplored += sides.passed_over([side for _, side in ranked])
        self.steps -= sides.cost
        if any(map(proposers.needs_plane, found.routes)):
            self.steps -= count * HALVINGS * self.batch.costs.judge
        if self.diagnosis.measured.irregular:
            self.steps -= count * TESTING
        for rank, side in ranked:
            self._far += [(rank, candidate) for candidate in self._beyond(side)]
        self._fewest = max(self._fewest, count + 1)

    def rounds(self, region: Region) -> list[Round]:
        """Give each row its candidates for the first round, and return the race's rounds.

        They are random starts in `region`. Starts beyond a switch replace the last of those.
        """
        method, goal = self.methods[0], self.problem.goal
        shortest = self.batch.costs.slope * method.shortest_climb
        count = max(most_candidates(self.steps, shortest), self._fewest)
        if method.steadiness > ALMOST_LINEAR and self.steps >= _FOR_A_PAIR:
            count = max(count, 2)
        if self.settings.optimizer != "sign":
            count = 1
        if count == 1 and self._unfinished:
            self.first = [self._unfinished]
        else:
            batch = self.batch.within(region)
            self.first = proposers.random_starts(batch, self.rows, self.methods, count, goal)
        for rank, candidate in self._far:
            self.first[count - 1 - rank] = proposers.without(
                self.first[count - 1 - rank], candidate.rows
            )
            self.first.append(candidate)
        if count == 1 and any(candidate.plane for candidate in self.later):
            return [Round(1, self.steps / 2)] * 2  # after the first, the pattern may take over
        return rounds_for(self.steps, count)

    def _beyond(self, side: FarSide) -> list[Candidate]:
        """Return the candidates that start beyond `side`'s switches.

        The model may run other code there, so a row gets a new diagnosis if its gradient needs one.
        """
        assert isinstance(self.batch, PerInput)
        usual, method = self.diagnosis, self.methods[0]
        branches = [switch.branch for switch in side.route if switch.exact]
        decided = {branch.address.key for branch in branches if branch.chooses or branch.units == 1}
        if usual.own_gradient_runs and usual.repaired <= decided:  # no surrogate is needed there
            method = Method(replace(method.loss, repairs=None))
        candidate = proposers.across(self.batch, self.rows, method, side)
        if not usual.measured.irregular:
            return [candidate]
        part = self.batch.select(side.rows)
        sample = Sample((part.inputs + side.best.delta).contiguous(), part.indices)
        candidates = []
        for places, own in rediagnosed(self.problem, usual, bool(method.loss.repairs), sample):
            if own is not usual:
                self.blockers += own.blockers
                loss = methods_for(self.problem, own, self.settings, sample.inputs)[0].loss
                chosen = candidate.select(side.rows.new_tensor(places))
                candidates.append(replace(chosen, method=Method(loss)))
        for other in candidates:
            candidate = proposers.without(candidate, other.rows)
        return [candidate, *candidates]

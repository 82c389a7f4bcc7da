"""What every kind of search offers to an attack: with gradients, or by queries."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from alma.gradients import Diagnosis
from alma.model.execution import Execution
from alma.problem.incident_problem import IncidentProblem
from alma.problem.problem import WON, Problem
from alma.search.batch import Batch, PerInput
from alma.search.incidents.incident_batch import IncidentBatch
from alma.search.race import Race
from alma.search.record import Record, Standing
from alma.search.settings import Settings


@dataclass(frozen=True)
class Found:
    delta: Tensor
    methods: list[str]
    record: Record = field(default_factory=Record)


@dataclass(frozen=True)
class Known:
    """What other searches have found for a batch."""

    smaller: Tensor | None = None
    """At a smaller eps."""
    earlier: Tensor | None = None
    """By this search, before it was cut short."""


class Searcher:
    """It is ready for one Problem, and takes batch after batch."""

    def __init__(self, problem: Problem, settings: Settings) -> None:
        self.problem, self.settings = problem, settings
        self.diagnosis, self.execution = Diagnosis(), Execution()
        self.explores = False
        """Whether it looks across the model's switches."""
        self.race: Race | None = None
        """That of the batch in hand, from which an interrupted search takes its best."""

    @property
    def can_explore(self) -> bool:
        return self.problem.threat.eps > 0 and not self.problem.tracer.encoder_only

    def batch(self, inputs: Tensor, indices: Sequence[int]) -> PerInput | IncidentBatch:
        seed, draws = self.settings.seed, self.settings.judging_draws
        if isinstance(self.problem, IncidentProblem):
            sliding, own = (
                self.problem.sliding(indices),
                self.problem.threat.around(inputs, indices),
            )
            return IncidentBatch(self.problem, sliding, inputs, seed, draws, own, sliding.counts)
        region = self.problem.threat.around(self.execution.arrange(inputs), indices)
        return PerInput(self.problem, self.execution, inputs, indices, seed, draws, region)

    def run(self, batch: Batch, known: Known | None = None, budget: int | None = None) -> Found:
        """Find each row's worst perturbation."""
        raise NotImplementedError

    def carried_on(self, batch: Batch, start: Tensor, steps: int, width: float = 1.0) -> Found:
        """Search on from a point that was found for a larger region."""
        raise NotImplementedError

    def within_less(self, batch: Batch, start: Tensor, steps: int) -> Tensor:
        """Like `carried_on`, but free to pick other swaps of category."""
        return self.carried_on(batch, start, steps).delta

    def so_far(self) -> Found:
        """Return the best that the last `run` had found when it was cut short."""
        assert self.race is not None
        with self.execution.applied_to(self.problem.tracer.model.module):
            self.race.settle()
        return Found(self.race.leader.best.delta.contiguous(), self.race.leader.methods)

    def _standing(self, gain: Tensor) -> Standing:
        wins = int((gain >= WON).sum()) if self.problem.stops else 0
        return Standing(float(gain.double().sum()), wins)

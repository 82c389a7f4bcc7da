"""Ask a model about changed inputs, and count the queries."""

from dataclasses import replace

import torch
from torch import Tensor

from alma.errors import AlmaError, tolerating
from alma.model import Trace
from alma.problem.goals.goal import Clean
from alma.search.batch import Batch, PerInput
from alma.search.incidents.incident_batch import IncidentBatch


class Asker:
    """An answer is the gain alone. That suits any goal."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    @property
    def width(self) -> int:
        """How many numbers one row's answer has."""
        return 1

    def select(self, rows: Tensor) -> "Asker":
        return type(self)(self.batch.select(rows))

    def answer(self, delta: Tensor) -> Tensor:
        """Return some numbers for each row, from which `loss` follows."""
        return self.batch.judge(delta)[:, None]

    def loss(self, delta: Tensor, answer: Tensor) -> Tensor:
        return answer[:, 0]


class OutputAsker(Asker):
    """An answer is the whole output.

    One query then tells about every value of the output, and the goal's own curvature, as of a
    squared error, need not be learnt.
    """

    def __init__(self, batch: PerInput) -> None:
        self.batch: PerInput = batch
        self._clean: Clean = batch.clean_for_judging()

    @property
    def width(self) -> int:
        return self._clean.output[0].numel()

    @torch.no_grad()
    def answer(self, delta: Tensor) -> Tensor:
        wanted = replace(self.batch.problem.goal.wanted, served=True)
        return self._clean.tracer.trace(self.batch.inputs + delta, wanted, ()).output.flatten(1)

    def loss(self, delta: Tensor, answer: Tensor) -> Tensor:
        return self.batch.problem.goal.loss(self._as_a_pass(delta, answer), self._clean)

    def _as_a_pass(self, delta: Tensor, answer: Tensor) -> Trace:
        inputs, output = self.batch.inputs + delta, answer.reshape(self._clean.output.shape)
        trace = Trace(inputs, inputs, (output,))
        return replace(trace, readings=self.batch.problem.goal.read(trace, self._clean))

    def is_enough(self) -> bool:
        """Whether the goal's score follows from the input and the output alone."""
        delta, goal = torch.zeros_like(self.batch.inputs), self.batch.problem.goal
        with tolerating(AlmaError, AttributeError, TypeError, LookupError), torch.enable_grad():
            answer = self._clean.output.flatten(1).clone().requires_grad_()
            score = goal.score(self._as_a_pass(delta, answer), self._clean)
            is_same = torch.allclose(score, self._clean.score, rtol=1e-4, equal_nan=True)
            return is_same and self.loss(delta, answer).requires_grad
        return False


class ScoresAsker(Asker):
    """An answer is the score of each window of an incident."""

    batch: IncidentBatch

    @property
    def width(self) -> int:
        return self.batch.sliding.starts.shape[1]

    def answer(self, delta: Tensor) -> Tensor:
        return self.batch.scores(delta)

    def loss(self, delta: Tensor, answer: Tensor) -> Tensor:
        return self.batch.loss_of(answer)


def asker_for(batch: Batch, widest: int) -> Asker:
    """Ask for whole outputs where the goal and the threat allow it, and they are not too wide."""
    if isinstance(batch, IncidentBatch) and ScoresAsker(batch).width <= widest:
        return ScoresAsker(batch)
    if isinstance(batch, PerInput) and not (batch.noisy or batch.problem.threat.through):
        asker = OutputAsker(batch)
        if batch.problem.goal.wanted.output and asker.width <= widest and asker.is_enough():
            return asker
    return Asker(batch)

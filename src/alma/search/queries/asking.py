"""Ask a model about changed inputs, and count the queries."""

from dataclasses import replace

import torch
from torch import Tensor

from alma.errors import AlmaError, tolerating
from alma.model import Trace
from alma.problem.goals.goal import Clean
from alma.search.batch import Batch, PerInput
from alma.search.incidents.incident_batch import IncidentBatch
from alma.search.queries.cells import cells_of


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

    def cells(self, movable: Tensor, most: int, draws: torch.Generator) -> Tensor:
        """Return the cell of each of an input's values. A probe moves a cell's values together."""
        return cells_of(movable, most, draws)

    def members(self, cells: Tensor, moving: Tensor) -> Tensor:
        """Return for each value how many moving ones share its cell's effect on an answer."""
        counts = moving.new_zeros(len(moving), int(cells.max()) + 1).index_add(1, cells, moving)
        return counts[:, cells]

    def predicted(self, slopes: Tensor, cells: Tensor, moves: Tensor) -> Tensor:
        """Return the change of the answer. `moves` are each value's part of its cell's move."""
        of_cells = moves.new_zeros(slopes.shape[:2]).index_add(1, cells, moves)
        return (of_cells[:, None] @ slopes)[:, 0]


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


class WindowAsker(ScoresAsker):
    """Rows a window apart share their cells, since no window reads two of them.

    So as many probes as a window has values give every slope, however long the incident is.
    """

    def cells(self, movable: Tensor, most: int, draws: torch.Generator) -> Tensor:
        table = self.batch.sliding.table
        time, columns = (movable.mT if table.has_time_last else movable).shape
        cells = torch.arange(time)[:, None] % (table.window or 1) * columns + torch.arange(columns)
        return (cells.mT if table.has_time_last else cells).flatten()

    def members(self, cells: Tensor, moving: Tensor) -> Tensor:
        return torch.ones_like(moving)

    def predicted(self, slopes: Tensor, cells: Tensor, moves: Tensor) -> Tensor:
        places = self._by_window(cells.to(moves).expand_as(moves)).long()
        return (slopes.mT.gather(2, places) * self._by_window(moves)).sum(2)

    def _by_window(self, values: Tensor) -> Tensor:
        """Return incidents × windows × values, with 0 for the rows around an incident."""
        sliding = self.batch.sliding
        sliding = replace(sliding, before=0 * sliding.before, after=0 * sliding.after)
        numbers = torch.arange(sliding.starts.numel(), device=values.device)
        windows = sliding.windows(sliding.rows(values.view_as(self.batch.inputs)), numbers)
        return windows.reshape(*sliding.starts.shape, -1)


def asker_for(batch: Batch, widest: int) -> Asker:
    """Ask for whole outputs where the goal and the threat allow it, and they are not too wide."""
    if isinstance(batch, IncidentBatch) and ScoresAsker(batch).width <= widest:
        return ScoresAsker(batch)
    if isinstance(batch, PerInput) and not (batch.noisy or batch.problem.threat.through):
        asker = OutputAsker(batch)
        if batch.problem.goal.wanted.output and asker.width <= widest and asker.is_enough():
            return asker
    return Asker(batch)

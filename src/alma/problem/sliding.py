"""Slide a detector over a batch of incidents, a bounded number of windows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alma.data.table.incidents import IncidentTable
from alma.model import Trace, Tracer, Wanted
from alma.problem.goals.alarms import Alarm
from alma.problem.goals.goal import Clean
from alma.rows import derive_seed, marked

Run = Callable[[Tensor, Wanted, Sequence[int]], Trace]
"""Makes one pass from windows, what to keep of it, and their seeds."""


class Pass(NamedTuple):
    """Some windows through the model."""

    trace: Trace
    score: Tensor
    loss: Tensor


@dataclass(frozen=True)
class Sliding:
    """A window's *number* is its place in the flattened grid of incidents × windows."""

    tracer: Tracer
    goal: Alarm
    table: IncidentTable
    indices: Sequence[int]
    size: int
    """The most windows in one pass."""
    before: Tensor
    after: Tensor
    """The rows around each incident, which its alarms read too. They stay as they are."""
    starts: Tensor
    """Incidents × windows: where each begins, counted from the first of `before`."""
    counts: Tensor

    @classmethod
    def over(
        cls, tracer: Tracer, goal: Alarm, table: IncidentTable, indices: Sequence[int], size: int
    ) -> "Sliding":
        own, watched = table.own[list(indices)], table.watched[list(indices)]
        (first, end), (earliest, latest) = table.places_of(own), table.places_of(watched)
        lead, tail = int((first - earliest).max()), int((latest - end).max())
        counts = watched[:, 1] - watched[:, 0] + 1
        windows = np.minimum(watched[:, :1] + np.arange(counts.max()), watched[:, 1:])

        def rows(places: np.ndarray) -> Tensor:  # those that are clipped are read by no window
            return table.scaled(table.order[places.clip(0, len(table.order) - 1)])

        parts = (
            rows(first[:, None] + np.arange(-lead, 0)),
            rows(end[:, None] + np.arange(tail)),
            torch.from_numpy(table.starts[windows] - first[:, None] + lead),
            torch.from_numpy(counts),
        )
        before, after, starts, count = (part.to(tracer.device) for part in parts)
        return cls(tracer.on(None), goal, table, indices, size, before, after, starts, count)

    def select(self, rows: Tensor) -> "Sliding":
        parts = {
            name: getattr(self, name)[rows] for name in ("before", "after", "starts", "counts")
        }
        return replace(self, indices=[self.indices[row] for row in rows.tolist()], **parts)

    def rows(self, incidents: Tensor) -> Tensor:
        """Return incidents × time × columns, with the rows around each."""
        own = incidents.mT if self.table.has_time_last else incidents
        return torch.cat([self.before.to(own), own, self.after.to(own)], 1)

    def own_part(self, rows: Tensor) -> Tensor:
        """Undo `rows`."""
        own = rows[:, self.before.shape[1] : rows.shape[1] - self.after.shape[1]]
        return own.mT if self.table.has_time_last else own

    def first(self, counts: Tensor) -> Tensor:
        """Mark so many windows of each incident."""
        return torch.arange(self.starts.shape[1], device=counts.device) < counts[:, None]

    def in_passes(self, marks: Tensor) -> Iterator[Tensor]:
        """Yield the numbers of the marked windows."""
        numbers = marked(marks.flatten())
        yield from numbers.split(self.size) if len(numbers) else ()

    def windows(self, rows: Tensor, numbers: Tensor) -> Tensor:
        found = rows.flatten(0, 1)[self._places(rows, numbers)]
        if self.table.window is None:
            return found[:, 0]
        return found.mT.contiguous() if self.table.has_time_last else found

    def add(self, rows: Tensor, numbers: Tensor, windows: Tensor) -> None:
        """Add each window's values to the rows that it reads."""
        values = (windows.mT if self.table.has_time_last else windows).reshape(-1, rows.shape[2])
        rows.view(-1, rows.shape[2]).index_add_(0, self._places(rows, numbers).flatten(), values)

    def run(
        self, windows: Tensor, numbers: Tensor, draw: object, served: bool, run: Run | None = None
    ) -> Pass:
        """`draw` decides a random model's noise, which is the same for a window in any batch."""
        goal, seeds = self.goal, self._seeds(numbers, draw)

        def as_clean(trace: Trace) -> Clean:  # a detector's score reads only its tracer
            return Clean(**vars(trace), tracer=self.tracer, goal=goal, indices=(), seeds=seeds)

        wanted = replace(goal.wanted, read=lambda t: goal.read(t, as_clean(t)), served=served)
        trace = (run or self.tracer.trace)(windows, wanted, seeds)
        clean = as_clean(trace)
        return Pass(trace, goal.score(trace, clean), goal.loss(trace, clean))

    @torch.no_grad()
    def scores(self, incidents: Tensor, marks: Tensor, draw: object, served: bool) -> Tensor:
        """Return incidents × windows, with 0 for a window that is not marked."""
        rows, scores = self.rows(incidents), incidents.new_zeros(marks.numel())
        for numbers in self.in_passes(marks):
            scores[numbers] = self.run(self.windows(rows, numbers), numbers, draw, served).score
        return scores.view(marks.shape)

    def first_alarms(self, series: Tensor) -> Tensor:
        """Return the window at which each incident first raises an alarm, or else its count."""
        assert self.goal.threshold is not None
        alarms = series > self.goal.threshold
        return torch.where(alarms.any(1), alarms.byte().argmax(1), self.counts)

    def _places(self, rows: Tensor, numbers: Tensor) -> Tensor:
        firsts = numbers // self.starts.shape[1] * rows.shape[1] + self.starts.flatten()[numbers]
        return firsts[:, None] + torch.arange(self.table.window or 1, device=numbers.device)

    def _seeds(self, numbers: Tensor, draw: object) -> list[int]:
        if not self.tracer.random:
            return []
        firsts = [derive_seed(draw, index) for index in self.indices]
        width = self.starts.shape[1]
        return [firsts[number // width] + number % width for number in numbers.tolist()]

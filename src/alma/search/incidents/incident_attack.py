"""Attack a table's incidents, batch by batch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError
from alma.problem.incident_problem import IncidentProblem
from alma.problem.problem import Problem
from alma.problem.scores import Scores
from alma.rows import evenly_spaced
from alma.search.attack import Attack, Deltas, Passes
from alma.search.batch import Batch
from alma.search.batch_size import BatchSize
from alma.search.incidents.delay import delayed
from alma.search.incidents.incident_batch import IncidentBatch
from alma.search.outcome import scores_of
from alma.search.searcher import Found
from alma.search.settings import Settings

_FOR_THE_DELAY = 2
"""About how many times longer a search is that also delays the alarms that it cannot hide."""
_EXAMINED_WINDOWS = 512


class IncidentAttack(Attack):
    problem: IncidentProblem

    def __init__(
        self, problem: Problem, samples: Samples, settings: Settings, sample: int | None = None
    ) -> None:
        if settings.universal or not _climbs_the_goal(settings):
            raise AlmaError(
                "An incident is attacked by itself, and on its alarms. Leave out --universal, and "
                "the options that choose an objective, a distance or the encoder."
            )
        super().__init__(problem, samples, settings, sample)
        together = self.problem.windows_at_once // int(self._windows.max())
        self.batches = BatchSize(1 if samples.mixed else max(together, 1))

    @cached_property
    def _windows(self) -> np.ndarray:
        watched = self.problem.table.watched
        return watched[:, 1] - watched[:, 0] + 1

    @cached_property
    def mean_size(self) -> float:
        return float(self._windows.mean())

    def size_of(self, rows: Sequence[int]) -> float:
        return float(self._windows[list(rows)].mean())

    def examined(self) -> tuple[int, Sequence[int]]:
        middles = self.problem.table.own[list(self.scored)].sum(1) // 2
        return round(len(self.scored) * self.mean_size), middles.tolist()

    def work(self, inputs: int | None = None) -> float:
        return super().work(inputs) * (_FOR_THE_DELAY if self._delays else 1)

    @property
    def _delays(self) -> bool:
        return not (self.problem.goal.higher_is_worse or self.problem.threat.allows_nothing)

    def _refined(self, batch: Batch, rows: Sequence[int], found: Found) -> Found:
        assert isinstance(batch, IncidentBatch)
        found = delayed(self.search, batch, found) if self._delays else found
        return super()._refined(batch, rows, found)

    def clean_passes(self, scores: Scores) -> tuple[Attack, Scores]:
        windows = self.samples.for_model
        some = self._on_windows(evenly_spaced(len(windows), _EXAMINED_WINDOWS))
        nothing = torch.zeros(1, *windows.shape)
        return some, scores_of(some.replay(some.scored, lambda _: nothing)).cpu()

    def attacked_passes(self, scores: Scores, deltas: Deltas, most: int) -> Passes:
        """Take from each of some incidents the window whose score the attack moved most."""
        moved = scores.index[scores.damage != 0]
        numbers, changes = [], []
        for index in moved[evenly_spaced(len(moved), most)].tolist():
            sliding, clean = self.problem.sliding([index]), self.inputs([index])
            attacked = self.problem.threat.apply(clean, [index], deltas([index]))
            marks = sliding.first(sliding.counts)
            before, after = (sliding.scores(x, marks, "blame", False) for x in (clean, attacked))
            number = (after - before).abs().argmax(1)
            changes.append(sliding.windows(sliding.rows(attacked) - sliding.rows(clean), number))
            numbers.append(int(self.problem.table.watched[index, 0]) + int(number))
        if not numbers:
            return Passes(self, scores, deltas)
        by_number = dict(zip(numbers, changes, strict=True))
        every = self._on_windows(None)

        def of_windows(rows: Sequence[int]) -> Tensor:
            return torch.cat([by_number[row] for row in rows])

        return Passes(every, scores_of(every.replay(sorted(by_number), of_windows)), of_windows)

    def _on_windows(self, numbers: Sequence[int] | None) -> Attack:
        windows, problem = self.samples.for_model, self.problem
        plain = Problem(problem.tracer, problem.goal, problem.threat)
        return Attack(plain, windows if numbers is None else windows.subset(numbers), self.settings)


def _climbs_the_goal(settings: Settings) -> bool:
    return (settings.objective, settings.distance, settings.encoder_only) == ("auto", "l2", False)

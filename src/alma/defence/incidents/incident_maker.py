"""Train a defence on a log's windows, and hold it to the alarms that an operator sees."""

import math
from dataclasses import dataclass

import torch

from alma.data import Samples
from alma.defence.costs import Cost, Costs, Figures
from alma.defence.incidents.labelled_log import LabelledLog, alarms_of, labelled
from alma.defence.making import DefenceMaker, Split
from alma.defence.plan import Plan
from alma.errors import AlmaError
from alma.problem.goals.alarms import Alarm
from alma.problem.problem import Problem
from alma.search.detector_scores import scores_on


@dataclass(kw_only=True)
class IncidentDefenceMaker(DefenceMaker):
    """Its `samples` are the windows of the `incidents`, and those of the `normal` data."""

    incidents: Samples
    normal: Samples | None

    @property
    def held_out(self) -> list[int]:
        return self._log.held_out

    def _split_by_verdict(self, problem: Problem) -> None:
        """Learn from the faults' alarms, and from the quiet windows of normal running.

        A fault's other windows are left free. To keep them quiet would keep the fault hideable.
        """
        goal = problem.goal
        assert isinstance(goal, Alarm) and goal.threshold is not None
        scores = scores_on(goal, problem.tracer, self.samples)
        self._log = labelled(self.incidents, self.normal, goal, scores)
        alarms, parts = (scores > goal.threshold).tolist(), (list[int](), list[int]())
        for windows, is_fault, is_held_out in self._log.stretches:
            parts[is_held_out].extend(number for number in windows if alarms[number] == is_fault)
        if not all(any(not alarms[number] for number in part) for part in parts):
            raise AlmaError("The normal data raises an alarm throughout. Check the threshold.")
        self.split = Split(_balanced(parts[0], alarms), parts[1], parts[1])

    def _costs(self, before: Problem, after: Problem, samples: Samples) -> Costs:
        return IncidentCosts(before, after, samples, self.plan, self._log)


def _balanced(windows: list[int], alarms: list[bool]) -> list[int]:
    """Repeat the alarms, which are rare in a log, until every batch has some."""
    loud = [number for number in windows if alarms[number]]
    return windows + loud * ((len(windows) - len(loud)) // max(2 * len(loud), 1))


class IncidentCosts(Costs):
    """Counts alarms after the alarm rule, on all the stretches that are held out."""

    def __init__(
        self, before: Problem, after: Problem, samples: Samples, plan: Plan, log: LabelledLog
    ) -> None:
        super().__init__(before, after, samples, plan)
        self._stretches = [stretch for stretch in log.stretches if stretch.is_held_out]
        self._rate_before, self._caught_before = self._alarms(before)

    def _verdicts(self, found: Figures) -> dict[str, Cost]:
        rate, caught = self._alarms(self.after)
        before, most = self._rate_before, self.plan.max_changed_alarms
        lost = (self._caught_before & ~caught).sum() / self._caught_before.sum().clamp(min=1)
        return {
            "false_alarms": Cost(rate, 0, (1 + most) * float(before), 0, 1),
            "false_alarms_before": Cost(before, 0, math.inf, 0, 1),
            "lost_incidents": Cost(lost, 0, most, 0, 1),
        }

    def _alarms(self, problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rate of false alarms, and which faults are caught."""
        goal = problem.goal
        assert isinstance(goal, Alarm)
        numbers = [number for stretch in self._stretches for number in stretch.windows]
        scores = scores_on(goal, problem.tracer, self.samples, numbers)
        parts = scores.split([len(stretch.windows) for stretch in self._stretches])
        false, caught = [], []
        for stretch, own in zip(self._stretches, parts, strict=True):
            if stretch.is_fault:
                caught.append(bool(alarms_of(goal, own).any()))
            else:
                false.append(alarms_of(goal, own))
        return torch.cat(false).double().mean(), torch.tensor(caught, dtype=torch.bool)

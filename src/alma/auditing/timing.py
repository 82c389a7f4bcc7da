"""Fit a job into the time that it was given, or say how long it will take."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from alma.auditing.job import Job
from alma.auditing.store import files
from alma.auditing.store.contents import PLAN_FILE
from alma.auditing.store.run_store import RunStore
from alma.model import Tracer
from alma.search.attack import Attack
from alma.search.planning import largest_plan, seconds_per_step
from alma.search.time_plan import TimePlan
from alma.serialising import from_plain, to_plain

Work = Callable[[Attack], float]
"""The steps that the whole job takes, if each of its attacks is like this one."""

_WORTH_SAYING = 10
"""Seconds. A shorter run is over before its estimate has been read."""


def measured_plan(job: Job, tracer: Tracer, work: Work, seconds: float | None = None) -> TimePlan:
    """Time a step, and plan for so many `seconds`, or else for all that the job has left."""
    whole, planning = job.attack(tracer), time.monotonic()
    each = seconds_per_step(whole, job.seconds_left)
    seconds = job.seconds_left if seconds is None else seconds - (time.monotonic() - planning)

    def work_of(plan: TimePlan) -> float:
        return work(replace(job, plan=plan).attack(tracer))

    return largest_plan(len(whole.scored), job.workers.count * seconds / each, work_of)


def stored_plan(job: Job, store: RunStore, make: Callable[[], TimePlan]) -> TimePlan:
    """Return the plan of the run in `store`, which is made once."""

    def first_or_stored() -> object:
        if not store.has(PLAN_FILE):
            files.write_result(store.output(PLAN_FILE), make())
        return to_plain(files.read_result(store.folder / PLAN_FILE, TimePlan))

    return from_plain(TimePlan, job.workers.from_leader(first_or_stored))


class Clock:
    """Follows the pace of a job that has `work` steps to do."""

    def __init__(self, job: Job, tracer: Tracer, work: float) -> None:
        self._job, self._tracer = job, tracer
        self._left = work / job.workers.count
        self._begun, self._spent = time.monotonic(), tracer.ledger.spent
        self._said = job.settings.time is not None or job.is_part or not job.workers.leads
        self._batches = 0
        self.hurries = False
        """Whether a batch may get fewer steps than were planned, to make up for a slow start."""

    @property
    def deadline(self) -> float:
        """When a search is cut short. Workers that sum their gradients cannot stop one by one."""
        alone = self._job.workers.count == 1
        return time.monotonic() + self._job.seconds_left if alone else math.inf

    @property
    def seconds_wanted(self) -> float:
        """What the rest of the work will take, at the pace so far."""
        spent = max(self._tracer.ledger.spent - self._spent, 1e-9)
        return self._left * (time.monotonic() - self._begun) / spent

    def skip(self, work: float) -> None:
        """Note work that is done."""
        self._left = max(self._left - work, 0)

    def steps_for_next_batch(self, planned: int) -> int:
        self._batches += 1
        if not self.hurries or self._batches == 1 or not self._left:
            return planned
        share = self._job.seconds_left / self.seconds_wanted
        return round(planned * min(max(share, 0.5), 1))

    def on_pace(self, seconds_per_step: float) -> None:
        """Say once how long the job will take."""
        seconds = seconds_per_step * self._left
        if self._said or seconds < _WORTH_SAYING:
            return
        self._said = True
        self._job.reporter.announce_duration(seconds, self._job.origin(self._tracer))

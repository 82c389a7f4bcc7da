"""Give the attacker the rows of both models' alarms, so that longer alarms are no defence."""

from dataclasses import replace

import numpy as np

from alma.auditing.job import Job
from alma.auditing.other_incidents import episodes
from alma.data.table.incidents import as_incidents
from alma.model import Autoencoder
from alma.problem.goals.alarms import Alarm
from alma.search.incidents.finding import incidents_of


def with_alarms_of(defended: Autoencoder, job: Job) -> Job:
    """Widen each of the job's incidents to the defended model's that share rows with it."""
    windows, goal = job.samples.windows, job.goal
    if windows is None or goal.higher_is_worse or job.samples.incidents.group_place is not None:
        return job
    assert isinstance(goal, Alarm)
    with replace(job, model=defended).traced() as tracer:
        theirs = incidents_of(windows, goal, job.threats[0], tracer, is_compared=True).incidents
    ours = job.samples.incidents
    of_theirs, of_ours = episodes(ours, theirs.own)

    def widened(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        both, numbers = np.concatenate([own, other]), np.concatenate([of_ours, of_theirs])
        parts = (both[numbers == number] for number in np.unique(of_ours))
        return np.array([(part.min(), part.max()) for part in parts])

    spans = widened(ours.own, theirs.own), widened(ours.watched, theirs.watched)
    return replace(job, samples=replace(as_incidents(windows, *spans), files=job.samples.files))

"""Settle the size at which a defended model will be served, and cut its training data from that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from alma.auditing.job import Job
from alma.data import DataOptions, Samples
from alma.defence.serving import crops_of
from alma.errors import AlmaError
from alma.loading.attempts import attempt
from alma.loading.fit_data import samples_for
from alma.model.feeding import has_rows
from alma.problem.threats.threat import Threat

LARGEST_BY_DEFAULT = 256
_MULTIPLE = 32
"""A default side is rounded down to this, which the strides of most models divide."""


def at_serving_size(job: Job, data: Any, reading: DataOptions, asked: Any) -> Job:
    """Return the job as it is, unless the model is served at a larger size than its samples."""
    samples = job.samples
    obstacle = _obstacle(job, data)
    sides = _own_sides(samples) if asked is None else DataOptions(size=asked).sides
    if asked is not None and (obstacle or sides is None):
        raise AlmaError(f"--serving-size {obstacle or 'needs one size for all'}. Omit it.")
    if obstacle or sides is None or sides == samples.shape[1:]:
        return job
    if sides[0] < samples.shape[1] or sides[1] < samples.shape[2]:
        if asked is None:
            return job
        raise AlmaError("--serving-size is smaller than the size of training. Lower --size.")
    served = samples_for(job.model, data, replace(reading, size=sides, crops=None))
    with job.traced():
        output = attempt(job.model, served.take([0]), [0])
    if not isinstance(output, Tensor):
        if asked is None:
            return job
        raise AlmaError(
            f"The model does not take pictures of {sides[1]}×{sides[0]}. Give another "
            "--serving-size, such as a multiple of 32."
        )
    served = replace(served, files=samples.files)
    return replace(job, samples=crops_of(served, samples.shape[1:], reading.crops, reading.seed))


def _own_sides(samples: Samples) -> tuple[int, int] | None:
    side = min(samples.shorter_side or 0, LARGEST_BY_DEFAULT) // _MULTIPLE * _MULTIPLE
    return (side, side) if side else None


def _obstacle(job: Job, data: Any) -> str:
    """Say what ties the job to its samples as they are."""
    threat, goal = job.threats[0], job.goal
    limits = (threat.tolerance, threat.increment, threat.only, *(threat.bounds or ()))
    if not job.samples.are_pictures or job.samples.own_size:
        return "is for pictures of one --size"
    if isinstance(data, Iterator):
        return "reads the data twice, and so takes no iterator"
    if any(map(has_rows, job.model.arguments.values())) or goal.is_for_each_input:
        return "cannot crop inputs that have arguments, labels or targets of their own"
    if type(threat) is not Threat or any(_follows_pixels(limit) for limit in limits):
        return "cannot crop a mask, or a threat of your own"
    return ""


def _follows_pixels(limit: Any) -> bool:
    if not isinstance(limit, Tensor):
        return limit is not None
    return any(side > 1 for side in (*limit.shape[:-3], *limit.shape[-2:]))

"""Share a given time between training a defence and testing it."""

import time
from dataclasses import replace

from alma.auditing.audit_run import REPORTING, work_of_audit
from alma.auditing.job import Job
from alma.auditing.timing import measured_plan
from alma.defence.before_after import reported
from alma.defence.making import DefenceMaker
from alma.defence.training import batch_size
from alma.search.attack import SCORING, Attack
from alma.search.time_plan import TimePlan
from alma.search.workers import Workers

_TRIAL_STEPS = 6
_TRAINING, _WITHOUT_REPORT = 0.5, 0.85
"""The share of the time for training, with a report and without one. The universal attack before
training adds about a tenth."""
_REPORTS = 5
"""How many reports are written: the defence's own, and those of four audits."""
_SERVED_STEPS, _PASSES = (40, 180), 8
"""About the steps on served pictures, without a report and with one, and those that a training
step takes for each of its inputs."""
_SLOWER = 1.2
"""About how many times longer a model with filters takes than its base."""


def plan_in_time(job: Job, fitting: DefenceMaker, with_report: bool) -> TimePlan:
    """Time a short training and a step of an attack, and plan both from that."""
    each, once = _training_seconds(fitting)
    left = job.seconds_left - once - with_report * _REPORTS * REPORTING
    if served := job.samples.served:  # which are checked at several strengths, and attacked
        passes = _SERVED_STEPS[with_report] * served.values_each / job.samples.values_each
        left -= min(each * passes / (_PASSES * batch_size(job.samples)), left / 2)
    training = left * (_TRAINING if with_report else _WITHOUT_REPORT) if each else 0
    steps = max(int(training / each), 1) if each else fitting.plan.length
    if not with_report:
        return TimePlan(1, 1, 1, steps)
    few = reported(job, fitting.held_out)
    with few.traced() as tracer:
        plan = measured_plan(few, tracer, _work_of_tests, left - 1.1 * training)
    return replace(plan, training_steps=steps)


def _training_seconds(fitting: DefenceMaker) -> tuple[float, float]:
    """Return the seconds of one training step, and of the work that `fit` does only once."""
    ticks, begun = list[float](), time.monotonic()
    trial = fitting.of_length(_TRIAL_STEPS)
    trial.workers = Workers()
    if trial.plan.method == "paper":  # whose perturbation is not fitted yet
        trial.plan = replace(trial.plan, method="fresh")
    trial.fit(None, progress=lambda done: ticks.append(time.monotonic()))
    whole = time.monotonic() - begun
    if len(ticks) < _TRIAL_STEPS:  # a purifier is not trained
        return 0.0, whole
    each = (ticks[_TRIAL_STEPS - 1] - ticks[1]) / (_TRIAL_STEPS - 2)
    return each, whole - _TRIAL_STEPS * each


def _work_of_tests(attack: Attack) -> float:
    """For each side: an audit at three eps, a universal one, and the old attacks replayed."""
    replayed = 4 * SCORING * len(attack.scored)
    return (1 + _SLOWER) * (work_of_audit(attack, 4) + replayed)

"""From what users have to what the core needs."""

import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from alma.api.bar import announce, is_watched
from alma.api.python_call import python_call
from alma.api.serving_size import at_serving_size
from alma.auditing.call import Call
from alma.auditing.job import Job
from alma.data import DataOptions, Samples
from alma.data.data_options import WINDOW_LAYOUTS
from alma.data.table.table_sources import is_table
from alma.errors import AlmaError, tolerating
from alma.loading.feasible_rows import with_exact_rows
from alma.loading.fit_data import samples_for
from alma.loading.fit_model import fitted, require_arguments
from alma.loading.models import wrap
from alma.loading.named_goals import Question, without_its_partner
from alma.loading.second_models import second_model
from alma.loading.threat_limits import threat_for, window_axis, with_files_read
from alma.loading.thresholds import at_quantile
from alma.loading.transfer import Transfer
from alma.model import Autoencoder
from alma.model.feeding import has_rows
from alma.notes import Conversion
from alma.option_groups import pick
from alma.problem.goals.alarms import Alarm
from alma.problem.goals.goal import Goal
from alma.problem.goals.second_model_goal import SecondModelGoal
from alma.problem.threats.eps import parse_budgets
from alma.problem.threats.threat import NOT_UNIVERSAL, Threat
from alma.progress import Progress, silent
from alma.proofs.proof_options import Proving
from alma.report.speaker import Speaker
from alma.search.incidents.finding import incidents_of
from alma.search.settings import Settings

DATA_KEYWORDS = (
    *("size", "channels", "layout", "limit", "skip_unreadable", "pixel_range", "sample_rate"),
    *("columns", "window", "stride", "group", "decimal"),
)
"""The options of `DataOptions` that are keywords of the functions too."""


def job_for(
    model: Any,
    data: Any,
    eps: Any,
    options: dict[str, Any],
    progress: Progress = silent,
    call: Call | None = None,
) -> Job:
    """Check every option, and open the data. The functions and the commands all start here."""
    begun = time.monotonic()
    call = call or python_call("audit", {"eps": eps, **options})
    require_one_budget(options)
    wrapped, goal = wrap(model), pick(Question, options).as_goal()
    if isinstance(goal, SecondModelGoal):
        goal = goal.using(second_model(goal.given, goal.reads_features))
        if goal.second.is_ours:
            goal.second.module.to(wrapped.placement()[0])
    if isinstance(goal, Alarm):
        wrapped = wrapped.changed().described(is_detector=True)
    if is_table(data) and wrapped.value_range is not None:
        wrapped = wrapped.changed(value_range=None)
    options, read = with_files_read(options)
    settings, reading = pick(Settings, options), pick(DataOptions, options)
    proving = pick(Proving, options)
    kind = options.get("threat", Threat)
    threats = tuple(pick(kind, options, eps=size, bounded=False) for size in parse_budgets(eps))
    _check_together(goal, threats[0], settings)
    if read:
        reading.refuse("a run with a mask", "crops")
    require_arguments(wrapped)
    is_compared = call.function == "replay" or options.get("baseline") is not None
    limit, has_incidents = reading.limit, _asks_for_incidents(wrapped, goal, data, reading)
    if has_incidents:  # of which the limit counts
        reading = replace(reading, limit=None)
    samples = samples_for(wrapped, data, reading, progress)
    if wrapped.value_range is not None and not samples.bounded:  # sounds are raw for any model
        wrapped = wrapped.changed(value_range=None)
    threats = tuple(replace(threat, bounded=wrapped.value_range is not None) for threat in threats)
    wrapped = fitted(wrapped, samples, limited=reading.limit is not None)
    threats = tuple(threat_for(threat, wrapped, samples, reading.layout) for threat in threats)
    if settings.universal and threats[0].has_row_rules:
        raise AlmaError(NOT_UNIVERSAL)
    samples = with_exact_rows(samples, threats[0])
    job = Job(
        wrapped,
        samples,
        threats,
        settings,
        Speaker(announce if is_watched() else lambda sentence: None, warnings.warn),
        call,
        goal,
        proving=proving,
        transfer_from=pick(Transfer, options).source_for(wrapped, samples),
        begun=begun,
    )
    if type(goal).fitted is not Goal.fitted:
        with job.traced() as tracer:
            goal = goal.fitted(tracer, samples)
            if isinstance(goal, Alarm) and options.get("normal") is not None:
                if goal.quantile is None and not (has_incidents and call.function == "defend"):
                    raise without_its_partner(goal)
                normal = _normal_samples(job, options["normal"], reading)
                goal = goal if goal.quantile is None else at_quantile(goal, tracer, normal)
                job, read = replace(job, normal=normal), [*read, *normal.files]
            if isinstance(goal, Alarm) and has_incidents:
                samples = incidents_of(samples, goal, threats[0], tracer, is_compared)
                goal = goal.for_incidents()
                samples = (
                    samples.subset(range(limit)) if limit and limit < len(samples) else samples
                )
    files = (*samples.files, *read, *goal.files)
    axis = window_axis(threats[0], wrapped, samples, reading.layout)
    job = replace(job, goal=goal, samples=replace(samples, files=files), column_axis=axis)
    if call.function == "defend":
        return at_serving_size(job, data, reading, options.get("serving_size"))
    return job


def _asks_for_incidents(model: Autoencoder, goal: Goal, data: Any, reading: DataOptions) -> bool:
    rows = (reading.window or 1) + bool(model.hints.forecast and reading.window)
    overlap = (reading.stride or 1) < rows
    if not isinstance(goal, Alarm):
        if overlap:
            raise AlmaError(
                "Windows that overlap share their rows, which only hide and false-alarm allow "
                f"for. Give one of those as --goal, or --stride {rows}."
            )
        return False
    if goal.alarm is not None and not (is_table(data) or model.about.scaler):
        raise AlmaError("--alarm needs the rows of a table, in their order. Give a CSV file.")
    return overlap or goal.alarm is not None or reading.group is not None


def _normal_samples(job: Job, data: Any, reading: DataOptions) -> Samples:
    """Read all of the normal data, in just the way that the job's own was read."""
    if any(map(has_rows, job.model.arguments.values())):
        raise AlmaError("The normal inputs have no arguments of their own. Give the threshold.")
    own, reading = job.samples.table, replace(reading, limit=None, crops=None)
    if own and is_table(data):
        columns = own.names if reading.columns is None else reading.columns
        layout = WINDOW_LAYOUTS[1 - own.column_axis] if reading.window else reading.layout
        reading = replace(reading, columns=columns, layout=layout)
    elif reading.columns is not None and not job.model.about.scaler:
        raise AlmaError("The data is a table with --columns. Give a table as --normal too.")
    normal = None
    if reading.group is not None:  # which the normal table need not have
        with tolerating(AlmaError):
            normal = samples_for(job.model, data, reading)
    normal = normal or samples_for(job.model, data, replace(reading, group=None))
    if normal.shape != job.samples.shape and not job.samples.own_size:
        raise AlmaError(
            f"The normal inputs have the shape {normal.shape}, and the others "
            f"{job.samples.shape}. Give data of one kind."
        )
    return normal


def require_one_budget(options: Mapping[str, Any]) -> None:
    for name in ("steps", "queries"):
        if options.get("time") is not None and options.get(name) is not None:
            raise AlmaError(f"time and {name} both decide how long the work is. Give one of them.")


def cautions(job: Job) -> list[str]:
    """Return what a command would say of the model, and of what was done to the data."""
    said = [*job.model.about.warnings, *job.losses]
    if not job.call.has("size"):
        resized = (note for note in job.samples.notes if note.kind is Conversion.RESIZED)
        said += map(job.reporter.sentence, resized)
    return said


def warn(sentences: Iterable[str]) -> None:
    """Tell the caller of a public function what a report would have said."""
    for sentence in sentences:
        warnings.warn(sentence, stacklevel=5)


def _check_together(goal: Goal, threat: Threat, settings: Settings) -> None:
    if threat.smallest and goal.threshold is None and not goal.stops_at_threshold:
        raise AlmaError(
            "smallest finds the least change that crosses a threshold. Give one (--threshold)."
        )
    if threat.smallest and settings.universal:
        raise AlmaError("smallest finds an eps for each input, and so cannot be universal.")

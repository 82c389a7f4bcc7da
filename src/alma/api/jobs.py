"""From what users have to what the core needs."""

from typing import Any

from torch import nn

from alma.data import Reading
from alma.errors import AlmaError
from alma.goals import Damage, Goal
from alma.goals.function import Function
from alma.loading.fitting import fitted, require_arguments
from alma.loading.models import wrap
from alma.loading.samples import samples_for
from alma.progress import Progress, silent
from alma.runs.job import Job
from alma.runs.options import pick
from alma.search.settings import Settings
from alma.threats import Threat
from alma.threats.eps import parse_budgets


def job_for(
    model: nn.Module, data: Any, eps: Any, options: dict[str, Any], progress: Progress = silent
) -> Job:
    """Check every option, and open the data. The functions and the commands all start here."""
    wrapped, goal = wrap(model), options.get("goal") or Damage()
    if isinstance(goal, type) or not (isinstance(goal, Goal) or callable(goal)):
        raise AlmaError("Give a goal such as alma.goals.Damage(), or a function.")
    goal, kind = goal if isinstance(goal, Goal) else Function(goal), options.get("threat", Threat)
    budgets, settings, reading = parse_budgets(eps), pick(Settings, options), pick(Reading, options)
    require_arguments(wrapped)
    samples = samples_for(wrapped, data, reading, progress)
    if wrapped.value_range and not samples.bounded:  # tables and sounds are always raw
        wrapped = wrapped.changed(value_range=None)
    limits = {name: limit for name, limit in samples.limits.items() if options.get(name) is None}
    threats = tuple(pick(kind, options, eps=e, bounded=samples.bounded, **limits) for e in budgets)
    wrapped = fitted(wrapped, samples, limited=reading.limit is not None)
    return Job(wrapped, samples, threats, settings, goal)

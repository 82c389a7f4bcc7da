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
    bounded, settings = wrapped.value_range is not None, pick(Settings, options)
    threats = tuple(pick(kind, options, eps=size, bounded=bounded) for size in parse_budgets(eps))
    reading = pick(Reading, options)
    require_arguments(wrapped)
    samples = samples_for(wrapped, data, reading, progress)
    wrapped = fitted(wrapped, samples, limited=reading.limit is not None)
    return Job(wrapped, samples, threats, settings, goal)

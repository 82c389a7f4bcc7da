"""The public function that tries one run's changes on another model."""

import os
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Unpack

from torch import Tensor

from alma.api.bar import own_or_bar
from alma.api.jobs import DATA_KEYWORDS, cautions, job_for, warn
from alma.api.keywords import ReplayKeywords
from alma.api.python_call import python_call
from alma.auditing.audit_run import Audit
from alma.auditing.baseline import Finished
from alma.auditing.replay_run import run_replay
from alma.data import DataOptions
from alma.data.data_options import parse_size
from alma.defence.plan import LIMITS
from alma.errors import AlmaError
from alma.loading.named_goals import Question, names_code
from alma.model.restore import one_at_a_time
from alma.option_groups import takes
from alma.problem.goals.goal import Goal
from alma.problem.threats.threat import Threat
from alma.progress import Progress

_OF_THE_QUESTION = {
    *(field.name for group in (DataOptions, Threat, Question) for field in fields(group)),
    *("threat", "universal"),
} - {"eps"}


@one_at_a_time()
@takes(DataOptions, *DATA_KEYWORDS)
@takes(Threat, *LIMITS)
@takes(Question, "threshold", "error", "normal", "alarm")
def replay(
    run: str | os.PathLike[str] | Audit,
    model: Any,
    data: Any = None,
    *,
    goal: Goal | Callable[..., Tensor] | str | None = None,
    threat: type[Threat] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ReplayKeywords],
) -> Audit:
    """Score a run's stored changes on another model, and set the two side by side.

    Nothing is searched, so the result says nothing about that model's worst case. The options are
    the run's own. Give again those that it could not store, such as a tensor or a function.

    Args:
        run: An audit, or its folder.
        model: See `attack`.
        data: The run's inputs. The default is the file that its command named.
        goal: The run's goal, perhaps with this model's own threshold.
    """
    earlier = Finished.open(run.folder if isinstance(run, Audit) else Path(run))
    given = {"goal": goal, "threat": threat, **options}
    data, eps, asked = as_it_was_asked(earlier, data, given)
    call = replace(python_call("replay", {**asked, "out": out}), arguments=("run", "model", "data"))
    job = job_for(model, data, eps, asked | {"mixed_sizes": True}, call=call)
    warn(cautions(job))
    with own_or_bar(progress, "Replaying") as report:
        return run_replay(job, earlier, None if out is None else Path(out), overwrite, report)


def as_it_was_asked(
    earlier: Finished, data: Any, given: dict[str, Any]
) -> tuple[Any, list[float], dict[str, Any]]:
    """Return the run's data, budgets and options, with those that are `given` in their place."""
    call, folder = earlier.summary.origin.call, earlier.store.folder
    given = {name: value for name, value in given.items() if value is not None}
    stored = {o.name: o.value for o in call.options if o.name in _OF_THE_QUESTION}
    if {"goal", "threshold"} & given.keys():
        stored.pop("threshold", None)
        stored.pop("normal", None)
        if "goal" not in given and earlier.summary.origin.goal.stops_at_threshold:
            stored["goal"] = earlier.summary.origin.goal.name
    if isinstance(stored.get("size"), str):
        stored["size"] = parse_size(stored["size"])
    asked = stored | given
    if missing := [name for name, value in asked.items() if value is None]:
        raise AlmaError(
            f"The run in {folder} was given its {missing[0]} in Python, and could not store it. "
            f"Give it again, as in alma.replay(run, model, data, {missing[0]}=...)."
        )
    # A folder may be a stranger's, and must not choose code to run.
    for name in ("goal", "through", "alarm"):
        if name not in given and (code := _code_in(name, stored.get(name))):
            raise AlmaError(
                f"The run in {folder} names {code} as its {name}, and a folder may run no code. "
                f"If you trust it, give it again with --{name}."
            )
    if data is None and (call.in_python or len(call.arguments) < 2):
        raise AlmaError(f"The run in {folder} names no file of data. Give the same data.")
    eps = [result.eps for result in earlier.summary.results]
    return call.arguments[-1] if data is None else data, eps, asked


def _code_in(name: str, value: Any) -> str | None:
    """Return the text in an option that would import something."""
    for text in value if isinstance(value, list) else [value]:
        if isinstance(text, str) and (names_code(text) if name == "goal" else ".py:" in text):
            return text
    return None

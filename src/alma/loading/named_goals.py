"""Goals as people name them: hide:0.0024, target:cat.png or file.py:function."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from alma.errors import AlmaError, choose
from alma.loading.factories import find, names_a_factory
from alma.problem.goals.alarm_rules import rule_named
from alma.problem.goals.alarms import ERRORS, Alarm, FalseAlarm, Hide
from alma.problem.goals.built_in import BUILT_IN
from alma.problem.goals.damage import Damage
from alma.problem.goals.downstream import Downstream
from alma.problem.goals.function import Function
from alma.problem.goals.goal import Goal, checked_threshold
from alma.problem.goals.latent import Latent
from alma.problem.goals.perceptual import Perceptual
from alma.problem.goals.quality import Quality
from alma.problem.goals.rate import Rate
from alma.problem.goals.target import Target
from alma.problem.goals.tokens import Tokens

_FORMS = (
    "damage, hide:THRESHOLD, false-alarm:THRESHOLD, quality, rate, tokens, tokens:MODULE, "
    "latent, perceptual, perceptual:MODEL, downstream:MODEL, embedding:MODEL, "
    "target:FILE, target-latent:FILE or file.py:function"
)
_PLAIN: dict[str, type[Goal]] = {
    "damage": Damage,
    "quality": Quality,
    "rate": Rate,
    "tokens": Tokens,
    "latent": Latent,
    "perceptual": Perceptual,
    "lpips": Perceptual,
}
_WITH_VALUE: dict[str, Callable[[Any], Goal]] = {
    "hide": Hide,
    "false-alarm": FalseAlarm,
    "tokens": Tokens,
    "perceptual": Perceptual,
    "downstream": Downstream,
    "embedding": lambda model: Downstream(model, embedding=True),
    "target": Target,
    "target-latent": lambda picture: Target(picture, at="latent"),
}


@dataclass(frozen=True)
class Question:
    goal: Annotated[Any, f"What the attacker wants: {_FORMS}."] = None
    threshold: Annotated[float | None, "Count the inputs whose score crosses this."] = None
    error: Annotated[str | None, "A detector's error: mse, the default, mae, l2 or max."] = None
    normal: Annotated[
        Any, "Normal data: for a threshold such as hide:q0.99, or to defend incidents."
    ] = None
    alarm: Annotated[Any, "What raises an alarm: 3/5 scores in a row, or their mean:3."] = None
    labels: Annotated[Any, "For downstream: a file with each input's right class."] = None

    def as_goal(self) -> Goal:
        goal, threshold = self.goal, checked_threshold(self.threshold)
        goal = _named(goal, threshold) if isinstance(goal, str) else goal
        goal = Damage() if goal is None else goal
        if isinstance(goal, type) or not (isinstance(goal, Goal) or callable(goal)):
            raise AlmaError("Give a goal such as alma.goals.Damage(), or a function.")
        goal = goal if isinstance(goal, Goal) else Function(goal)
        goal = self._with_alarm(self._with_error(goal))
        if self.labels is not None:
            if not isinstance(goal, Downstream):
                raise AlmaError("--labels belongs to the goal downstream. Omit it.")
            goal = goal.with_labels(self.labels)
        if threshold in (None, goal.threshold):
            return goal
        if isinstance(goal, Alarm) and goal.quantile is not None:
            raise AlmaError(
                "The threshold is a quantile of the normal data already. Give only one."
            )
        if goal.threshold is not None:
            raise AlmaError(f"The goal's threshold is {goal.threshold:g} already. Give only one.")
        goal = copy.copy(goal)
        goal.threshold = threshold
        return goal

    def _with_alarm(self, goal: Goal) -> Goal:
        if self.alarm is None:
            return goal
        if not isinstance(goal, Alarm):
            raise AlmaError("--alarm belongs to hide and false-alarm. Give one as --goal.")
        goal, is_code = copy.copy(goal), isinstance(self.alarm, str) and ".py:" in self.alarm
        goal.alarm = find(self.alarm) if is_code else self.alarm
        rule_named(goal.alarm)
        return goal

    def _with_error(self, goal: Goal) -> Goal:
        """Apply and check the options that only a detector's goals have."""
        if not isinstance(goal, Alarm):
            if self.error is not None or self.normal is not None:
                raise AlmaError("--error and --normal belong to hide and false-alarm. Omit them.")
            return goal
        if goal.quantile is not None and self.normal is None:
            raise without_its_partner(goal)
        if self.error is None:
            return goal
        if goal.error not in (None, self.error):
            raise AlmaError("The goal has an error of its own already. Give only one.")
        choose("error", self.error, ERRORS)
        goal = copy.copy(goal)
        goal.error = self.error
        return goal


def names_code(text: str) -> bool:
    """Whether reading this goal would import a file or a module."""
    name, value = _parts(text)
    if name in ("perceptual", "downstream", "embedding"):
        return names_a_factory(value)
    return name not in _PLAIN and name not in _WITH_VALUE and names_a_factory(text)


def _parts(text: str) -> tuple[str, str]:
    name, _, value = text.partition(":")
    return name.strip().lower().replace("_", "-"), value


def _named(text: str, threshold: float | None) -> Any:
    name, value = _parts(text)
    if name in _PLAIN and not value:
        return _PLAIN[name]()
    if name in _WITH_VALUE and (value or name in ("hide", "false-alarm")):
        return _WITH_VALUE[name](value or threshold)
    if names_code(text):
        return find(text)
    raise AlmaError(f"The goal is {text!r}. Give one of: {_FORMS}.")


def as_keywords(goal: Any) -> dict[str, Any]:
    """Return keywords of plain values that make the same goal, if there are any."""
    if not isinstance(goal, Goal) or BUILT_IN.get(goal.name) is not type(goal):
        return {}
    given = {name: value for name, value in vars(goal).items() if value is not None}
    if given.keys() <= {"threshold", "error"} and not callable(given.get("error")):
        return {"goal": goal.name, **given}
    return {}


def without_its_partner(goal: Goal) -> AlmaError:
    return AlmaError(
        f"A quantile and normal data go together. Give --goal {goal.name}:q0.99 and "
        "--normal DATA, or neither."
    )

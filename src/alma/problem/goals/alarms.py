"""An anomaly detector's two questions. It raises an alarm when the error passes a threshold."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError, choose
from alma.model import Trace, Tracer
from alma.problem.goals.alarm_rules import AlarmRule, rule_named
from alma.problem.goals.goal import Clean, Goal, checked_threshold, one_per_input
from alma.problem.goals.words import Phrases
from alma.problem.threats.eps import parse_number
from alma.rows import row_max, row_mean, row_norm

_MEANING = "An alarm is a {quantity} above {threshold:.4g}."
ERRORS: dict[str, Callable[[Tensor], Tensor]] = {
    "mse": lambda difference: row_mean(difference.square()),
    "mae": lambda difference: row_mean(difference.abs()),
    "l2": row_norm,
    "max": lambda difference: row_max(difference.abs()),
}
"""By name, from the difference between a reconstruction and its input."""
_SOFT_MAXIMUM = 0.02
"""Errors within about this share of the largest are lowered together with it."""


class Alarm(Goal):
    quantity = "reconstruction error"
    stops_at_threshold = True
    alarm: str | Callable[[Tensor], Tensor] | None = None
    """The rule that raises an alarm, if it reads more than one score."""
    of_incidents: ClassVar[dict[str, str]]
    """The `phrases` that differ where an input is an incident."""
    _quantile: float | None = None

    def __init__(
        self,
        threshold: float | str | None = None,
        error: str | Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        if isinstance(threshold, str) and threshold.strip().lower().startswith("q"):
            self._quantile, threshold = _checked_quantile(threshold), None
        super().__init__(checked_threshold(threshold))
        if not (error is None or callable(error)):
            choose("error", error, ERRORS)
        self.error = error

    @property
    def quantile(self) -> float | None:
        """Of normal data, at which the threshold lies."""
        return self._quantile

    @property
    def rule(self) -> AlarmRule:
        return rule_named(self.alarm)

    def for_incidents(self) -> "Alarm":
        goal = copy.copy(self)
        rule = self.rule.words.replace("{", "{{").replace("}", "}}")
        meaning = f"An alarm takes {rule} above {{threshold:.4g}}."
        goal.phrases = replace(self.phrases, meaning=meaning, **self.of_incidents)
        return goal

    def fitted(self, tracer: Tracer, samples: Samples) -> "Alarm":
        model, goal = tracer.model, copy.copy(self)
        has_score = model.hints.returns_score or model.about.threshold is not None
        if self.error is not None and model.hints.returns_score:
            raise AlmaError("The model returns its own score, and no reconstruction. Omit error.")
        if has_score and self.error is None:
            goal.quantity = "score"
        elif self.error == "mse" and not has_score:
            goal.error = None  # which is how runs store the default
        if self.threshold is None and self.quantile is None:
            if model.about.threshold is None or self.error is not None:
                raise AlmaError(
                    f"Give the detector's threshold, as in {self.name}:0.0024, or a quantile of "
                    f"normal data, as in {self.name}:q0.99 with --normal DATA."
                )
            goal.threshold = model.about.threshold
        return goal

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        if not callable(self.error):
            return ()
        # Copies, because the function may work in place.
        error = self.error(_target(attacked, clean).clone(), attacked.output.clone())
        return (one_per_input(error, clean, "The error function"),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        if callable(self.error):
            return attacked.readings[0]
        own = clean.tracer.model.own_score(attacked.output, attacked.returned)
        if own is not None and self.error is None:
            return own
        return ERRORS[self.error or "mse"](attacked.output - _target(attacked, clean))

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        if self.error != "max" or self.threshold is None:
            return super().loss(attacked, clean)
        # The largest error alone has a gradient for one value, and hides the next in line.
        sizes = (attacked.output - _target(attacked, clean)).abs().flatten(1)
        width = _SOFT_MAXIMUM * sizes.detach().amax(1).clamp(min=1e-30)
        return self.sign * width * (sizes / width[:, None]).logsumexp(1)


def _checked_quantile(text: str) -> float:
    quantile = parse_number(text.strip()[1:], "The quantile")
    if not 0 < quantile <= 1:
        raise AlmaError(f"The quantile is {quantile:g}. Give a share, as in q0.99.")
    return quantile


def _target(attacked: Trace, clean: Clean) -> Tensor:
    return clean.tracer.model.reconstructed(attacked.received)


class Hide(Alarm):
    """Bring the error down to `threshold` or below, so that a fault raises no alarm.

    Args:
        threshold: A number, or "q0.99" for that quantile of the `normal` data. A PyOD detector
            brings its own.
        error: Of Y(x′) − x′: "mse", "mae", "l2" or "max". Or a function `error(x′, Y(x′))` of one
            value per input. The default is the model's own score if it has one, and else "mse".
    """

    name = "hide"
    higher_is_worse = False
    opposite = "false-alarm"
    of_incidents: ClassVar = {
        "candidates": "incidents",
        "held": "count of incidents still caught",
        "harm": "share of incidents hidden",
        "despite_defence": (
            "a fresh attack at {eps} hides {after} of the incidents, against {before} before"
        ),
    }
    phrases = Phrases(
        meaning=_MEANING,
        candidates="alarms",
        outcome="hidden",
        short_outcome="hidden",
        heading="hidden",
        already="raise no alarm to begin with",
        held="count of alarms still raised",
        harm="share of alarms hidden",
        despite_defence=(
            "a fresh attack at {eps} hides {after} of the alarms, against {before} before"
        ),
    )


class FalseAlarm(Alarm):
    """Push the error above `threshold`, so that a normal input raises an alarm. See `Hide`."""

    name = "false-alarm"
    rewards_distortion = True
    opposite = "hide"
    of_incidents: ClassVar = {"candidates": "quiet stretches"}
    phrases = Phrases(
        meaning=_MEANING,
        candidates="normal {noun}",
        outcome="made to raise an alarm",
        short_outcome="made to raise an alarm",
        already="raise an alarm to begin with",
        harm="share of false alarms raised",
        despite_defence=(
            "a fresh attack at {eps} makes {after} of the quiet inputs raise an alarm, against "
            "{before} before"
        ),
    )

"""An anomaly detector's two questions. It raises an alarm when the error passes a threshold."""

from collections.abc import Callable

from torch import Tensor

from alma.errors import AlmaError
from alma.model import Trace
from alma.problem.goals.goal import Clean, Goal, one_per_input
from alma.problem.goals.words import Phrases
from alma.rows import row_mean

_MEANING = "An alarm is a reconstruction error above {threshold:.4g}."


class _Alarm(Goal):
    quantity = "reconstruction error"
    stops_at_threshold = True

    def __init__(
        self, threshold: float, error: Callable[[Tensor, Tensor], Tensor] | None = None
    ) -> None:
        if threshold is None:
            raise AlmaError(f"Give the detector's threshold, as in {self.name}:0.0024.")
        super().__init__(threshold)
        self.error = error

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        if self.error is None:
            return ()
        # Copies, because the function may work in place.
        error = self.error(_target(attacked, clean).clone(), attacked.output.clone())
        return (one_per_input(error, clean, "The error function"),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        if self.error is not None:
            return attacked.readings[0]
        return row_mean((attacked.output - _target(attacked, clean)).square())


def _target(attacked: Trace, clean: Clean) -> Tensor:
    return clean.tracer.model.reconstructed(attacked.received)


class Hide(_Alarm):
    """Bring the error down to `threshold` or below, so that a fault raises no alarm.

    The error is the mean of (Y(x′) − x′)², or `error(x′, Y(x′))`, with one value per input.
    """

    name = "hide"
    higher_is_worse = False
    opposite = "false-alarm"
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


class FalseAlarm(_Alarm):
    """Push the error above `threshold`, so that a normal input raises an alarm. See `Hide`."""

    name = "false-alarm"
    rewards_distortion = True
    opposite = "hide"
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

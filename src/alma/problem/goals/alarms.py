"""An anomaly detector's two questions. It raises an alarm when the error passes a threshold."""

from collections.abc import Callable

from torch import Tensor

from alma.errors import AlmaError
from alma.model import Trace
from alma.problem.goals.goal import Clean, Goal, one_per_input
from alma.rows import row_mean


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


class FalseAlarm(_Alarm):
    """Push the error above `threshold`, so that a normal input raises an alarm. See `Hide`."""

    name = "false-alarm"
    rewards_distortion = True

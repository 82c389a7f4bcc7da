"""Bound an incident's series by bounding its windows, each under an attack of its own."""

import torch
from torch import Tensor

from alma.problem.incident_problem import IncidentProblem
from alma.proofs.network import rounding_of
from alma.proofs.prover import Prover
from alma.rows import marked

_AT_ONCE = 64
_MOST_ALARMS = 128
"""Of an incident's surest alarms, so many get a first bound, with no splits."""
_MOST_SPLIT = 3
"""And so many get splits."""


class IncidentBounds:
    """An alarm rule never falls when a score rises, so it takes bounds as it takes scores."""

    def __init__(self, prover: Prover, problem: IncidentProblem, index: int, clean: Tensor) -> None:
        self._prover, self._problem, self._goal = prover, problem, problem.goal
        self._sliding = sliding = problem.sliding([index])
        self._rows, marks = sliding.rows(clean), sliding.first(sliding.counts)
        self._reached = sliding.scores(clean, marks, "proof", served=True)[0].double()
        self._bounds = torch.full_like(self._reached, prover.no_bound)

    def peak(self) -> Tensor:
        """Return a bound on the peak of the series, under any legal change."""
        if self._goal.higher_is_worse:
            self._keep_all_quiet()
        else:
            self._keep_one_alarm()
        return self._series(self._bounds).max()

    def _keep_one_alarm(self) -> None:
        span = self._goal.rule.span or 1
        self._bound(self._read_by(self._alarms()[:_MOST_ALARMS]), splits=0)
        tried = torch.zeros_like(self._bounds, dtype=torch.bool)
        for _ in range(_MOST_SPLIT):
            alarms = self._alarms()
            alarms = alarms[~tried[alarms]][:1]
            if self._is_proved() or not len(alarms):
                return
            tried[max(int(alarms) - span // 2, 0) : int(alarms) + span // 2 + 1] = True
            self._bound(self._read_by(alarms))

    def _keep_all_quiet(self) -> None:
        self._bound(torch.arange(len(self._bounds), device=self._bounds.device), splits=0)
        if not (self._is_proved() or len(self._alarms())):
            self._bound(self._read_by(marked(self._goal.met(self._series(self._bounds)))))

    def _alarms(self) -> Tensor:
        """Return where the worst scores seen so far raise an alarm, the highest first."""
        series = self._series(self._reached)
        order = series.argsort(descending=True, stable=True)
        return order[series[order] > (self._goal.threshold or 0)]

    def _read_by(self, alarms: Tensor) -> Tensor:
        earlier = torch.arange(self._goal.rule.span or 1, device=alarms.device)
        return (alarms[:, None] - earlier).unique()

    def _is_proved(self) -> bool:
        return bool(self._prover.proves(self._series(self._bounds).max()))

    def _series(self, scores: Tensor) -> Tensor:
        rule, sign = self._goal.rule, self._goal.sign
        rounding = rounding_of((rule.span or 1) + 2) * scores.abs().nan_to_num(posinf=0)
        return rule.series((scores + sign * rounding)[None], self._sliding.counts)[0]

    def _bound(self, numbers: Tensor, splits: int | None = None) -> None:
        prover, sign = self._prover, self._goal.sign
        # A mean gains from every window's bound, and not only from its verdict.
        tighten = splits is None and self._goal.rule.adds_up
        for some in numbers.split(_AT_ONCE) if len(numbers) else ():
            windows = self._sliding.windows(self._rows, some)
            prover.confirm(windows, self._sliding.tracer.reconstruct(windows, ()))
            own = self._problem.threat, windows, range(len(windows)), windows
            bound, reached, _ = prover.bracket(*own, splits, tighten)
            self._bounds[some] = sign * torch.minimum(sign * bound, sign * self._bounds[some])
            self._reached[some] = sign * torch.maximum(sign * reached, sign * self._reached[some])

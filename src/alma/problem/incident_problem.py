"""A problem whose inputs are incidents. An incident's score is the peak of its series."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.data.examples import Examples
from alma.data.table.incident_charts import thinned
from alma.data.table.incidents import IncidentTable
from alma.problem.goals.alarms import Alarm
from alma.problem.problem import WON, Problem
from alma.problem.scores import Scores
from alma.problem.sliding import Sliding
from alma.rows import row_sum

_DISTANCES = ("damage", "noise_damage", "input_error", "error_to_original", "clean_error")


@dataclass(frozen=True)
class IncidentProblem(Problem):
    """Its `tracer`, and so `clean` and `reading`, are still for single windows."""

    goal: Alarm
    table: IncidentTable
    windows_at_once: int

    def sliding(self, indices: Sequence[int]) -> Sliding:
        return Sliding.over(self.tracer, self.goal, self.table, indices, self.windows_at_once)

    def merit(self, scores: Scores) -> Tensor:
        """Where an incident is not hidden, a later first alarm is what counts."""
        if scores.delay is None:
            return super().merit(scores)
        length = torch.as_tensor(self.table.own[:, 1] - self.table.own[:, 0] + 1).to(scores.delay)
        delay = scores.delay.clamp(min=0)
        return torch.where(self.goal.met(scores.score), WON, delay / (delay + length[scores.index]))

    def scorer(
        self, inputs: Tensor, indices: Sequence[int], draw: object
    ) -> Callable[[Tensor], Tensor]:
        sliding = self.sliding(indices)

        def peak(attacked: Tensor) -> Tensor:
            scores = sliding.scores(attacked, sliding.first(sliding.counts), draw, served=True)
            return self.goal.rule.series(scores, sliding.counts).amax(1)

        return peak

    @torch.no_grad()
    def measure(
        self,
        inputs: Tensor,
        indices: Sequence[int],
        attacked: Tensor,
        seed: int,
        draws: int,
        detailed: bool = False,
    ) -> tuple[Examples, Scores]:
        sliding, drawn = self.sliding(indices), []
        versions = attacked, inputs, self.with_noise(inputs, indices, seed)
        for draw in reversed(range(draws if self.tracer.random else 1)):  # the first is shown
            series, distances = self._series(sliding, versions, (seed, "score", draw))
            alarms = torch.stack([sliding.first_alarms(each) for each in series])
            drawn.append((series.amax(2), alarms, distances))
        peaks, alarms, distances = (torch.stack(part) for part in zip(*drawn, strict=True))
        score, clean_score, noise_score = peaks.mean(0)
        scores = Scores(
            index=torch.tensor(indices, device=inputs.device),
            score=score,
            clean_score=clean_score,
            noise_score=noise_score,
            amplification=torch.zeros_like(score),
            **dict(zip(_DISTANCES, distances.mean(0), strict=True)),
        )
        if not self.goal.higher_is_worse:
            scores = self._with_delays(scores, sliding, alarms.median(0).values)
        scores = self.completed(scores, inputs, indices, attacked, peaks[:, 0])
        if detailed:
            assert self.goal.threshold is not None
            cases = inputs, attacked, series[1], series[0]
            return thinned(self.table, indices, *cases, self.goal.threshold), scores
        return Examples(inputs, attacked, clean_score[:, None], score[:, None]), scores

    def _series(
        self, sliding: Sliding, versions: Sequence[Tensor], draw: object
    ) -> tuple[Tensor, Tensor]:
        """Return the attacked, the clean and the noisy series, and the `_DISTANCES`."""
        marks, rows = sliding.first(sliding.counts), [sliding.rows(each) for each in versions]
        scores = versions[0].new_zeros(3, marks.numel())
        squares = versions[0].new_zeros(len(_DISTANCES), marks.numel())
        target = self.tracer.model.reconstructed
        for numbers in sliding.in_passes(marks):
            passes = [sliding.run(sliding.windows(r, numbers), numbers, draw, True) for r in rows]
            hit, clean, noisy = (each.trace for each in passes)
            differences = (
                hit.output - clean.output,
                noisy.output - clean.output,
                hit.output - target(hit.input),
                hit.output - target(clean.input),
                clean.output - target(clean.input),
            )
            scores[:, numbers] = torch.stack([each.score for each in passes])
            squares[:, numbers] = torch.stack([row_sum(each.square()) for each in differences])
        series = [self.goal.rule.series(each.view(marks.shape), sliding.counts) for each in scores]
        return torch.stack(series), squares.view(-1, *marks.shape).sum(2).sqrt()

    def _with_delays(self, scores: Scores, sliding: Sliding, alarms: Tensor) -> Scores:
        """`alarms` are the first in the attacked, the clean and the noisy incidents."""
        table, is_quiet = self.table, alarms == sliding.counts
        firsts = table.watched[list(sliding.indices), 0]
        windows = firsts + alarms.minimum(sliding.counts - 1).cpu().numpy()
        places = table.starts[windows] + (table.window or 1) - 1
        rows = torch.as_tensor(table.order[places]).to(alarms).where(~is_quiet, -1)
        delays = torch.as_tensor(places - places[1]).to(scores.score).where(~is_quiet, math.inf)
        delay, _, noise_delay = delays.where(~is_quiet[1], 0)
        found = {"alarm_row": rows[0], "clean_alarm_row": rows[1]}
        return replace(scores, delay=delay, noise_delay=noise_delay, **found)

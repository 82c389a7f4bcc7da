"""What a search sees of one batch: a gradient for each loss, and a gain for each point."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.goals.goal import Clean
from alma.gradients import Diagnosis, Relaxation
from alma.gradients.trials import input_gradient
from alma.model import Trace, Wanted
from alma.problem import Problem
from alma.rows import derive_seed
from alma.search.execution import Execution
from alma.search.losses import Loss


@dataclass
class PerInput:
    """One perturbation for each input. Clean passes are computed once, and kept."""

    problem: Problem
    diagnosis: Diagnosis
    execution: Execution
    inputs: Tensor
    indices: Sequence[int]
    seed: int
    judging_draws: int
    """How many fixed draws of a random model decide between two points."""
    steps_taken: int = 0

    def __post_init__(self) -> None:
        self.inputs = self.execution.arrange(self.inputs)
        self.region = self.problem.threat.around(self.inputs, self.indices)
        self.noisy = self.problem.tracer.random
        """Whether each gradient is of another draw, and so gives no gain."""
        self._kept: dict[tuple[Wanted, object], Clean] = {}

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, coarse: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Return the exact gain, if this pass gives it, and the gradient."""
        self.steps_taken += 1
        clean = self._clean(loss.wanted, self.steps_taken if self.noisy else None)
        tracer, wanted = self.problem.tracer, self.problem.reading(loss.wanted, clean)
        attacked = (self.inputs + delta).requires_grad_()
        coarse = coarse and self.execution.bfloat16
        with torch.autocast(attacked.device.type, torch.bfloat16, enabled=coarse):
            if loss.repaired:
                trace = self.diagnosis.trace(tracer, attacked, wanted, clean.seeds, relaxation)
            else:
                trace = tracer.trace(attacked, wanted, clean.seeds)
        gradient = input_gradient(loss.value(trace, clean).sum(), attacked)
        scored = wanted.output or not self.problem.goal.wanted.output
        if self.noisy or coarse or relaxation.softness or not scored:
            return None, gradient
        return self._gain(trace, clean), gradient

    @torch.no_grad()
    def judge(self, delta: Tensor) -> Tensor:
        """Return the goal's gain for each row."""
        gains, wanted = [], self.problem.goal.wanted
        for draw in range(self.judging_draws if self.noisy else 1):
            clean = self._clean(wanted, ("judge", draw) if self.noisy else None)
            reading = self.problem.reading(wanted, clean)
            trace = self.problem.tracer.trace(self.inputs + delta, reading, clean.seeds)
            gains.append(self._gain(trace, clean))
        return torch.stack(gains).mean(0)

    def select(self, rows: Tensor) -> "PerInput":
        indices = [self.indices[row] for row in rows.tolist()]
        return replace(self, inputs=self.inputs[rows], indices=indices)

    @torch.no_grad()
    def _gain(self, trace: Trace, clean: Clean) -> Tensor:
        return self.problem.goal.gain(self.problem.goal.score(trace, clean), clean.score)

    def _clean(self, wanted: Wanted, draw: object) -> Clean:
        if (wanted, draw) in self._kept:
            return self._kept[wanted, draw]
        seeds = [derive_seed(self.seed, "search", i, draw) for i in self.indices if self.noisy]
        clean = self.problem.clean(self.inputs, self.indices, seeds, wanted)
        if not isinstance(draw, int):  # a step's own draw never comes again
            self._kept[wanted, draw] = clean
        return clean

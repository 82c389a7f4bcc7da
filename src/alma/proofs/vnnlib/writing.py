"""State a detector's open inputs for another verifier: its score in ONNX, and a box for each."""

import io
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from alma.model import Autoencoder
from alma.problem.goals.alarms import ERRORS, Alarm
from alma.problem.problem import Problem
from alma.proofs.threat_boxes import covering, flat


class _Score(nn.Module):
    def __init__(self, model: Autoencoder, goal: Alarm) -> None:
        super().__init__()
        self.model, self._error = model, goal.error

    def forward(self, inputs: Tensor) -> Tensor:
        target, output = self.model.reconstructed(inputs), self.model.run(inputs)[0]
        if callable(self._error):
            return self._error(target, output).reshape(-1, 1)
        # For l2, the threshold is squared instead, since few verifiers take a root.
        if self._error == "l2":
            return (output - target).flatten(1).square().sum(1, keepdim=True)
        return ERRORS[self._error or "mse"](output - target).reshape(-1, 1)


def can_be_stated(problem: Problem) -> bool:
    """Whether the threat is a box, and the score that of one input by itself."""
    threat = problem.threat
    is_box = threat.norm == "linf" and not threat.has_row_rules
    return is_box and type(problem) is Problem and isinstance(problem.goal, Alarm)


def score_as_onnx(problem: Problem, sample: Tensor) -> bytes:
    assert isinstance(problem.goal, Alarm)
    score, file = _Score(problem.tracer.model, problem.goal), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(score.eval(), (sample[:1],), file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


def as_property(problem: Problem, clean: Tensor, index: int) -> str:
    """It is unsat if no point of the input's box is on the attacker's side of the threshold."""
    goal, boxes = problem.goal, covering(problem.threat, clean, [index]).boxes
    assert isinstance(goal, Alarm) and goal.threshold is not None
    low, high = ((flat(clean) + side)[0].tolist() for side in (boxes.low, boxes.high))
    lines = [f"; Input {index}. Y_0 is its score{', squared' * (goal.error == 'l2')}."]
    lines += [f"(declare-const X_{place} Real)" for place in range(len(low))]
    lines += ["(declare-const Y_0 Real)"]
    for place, (least, most) in enumerate(zip(low, high, strict=True)):
        lines += [f"(assert (>= X_{place} {_decimal(least)}))"]
        lines += [f"(assert (<= X_{place} {_decimal(most)}))"]
    limit = goal.threshold ** (2 if goal.error == "l2" else 1)
    lines += [f"(assert ({'>=' if goal.higher_is_worse else '<='} Y_0 {_decimal(limit)}))"]
    return "\n".join(lines) + "\n"


def _decimal(value: float) -> str:
    return np.format_float_positional(value, trim="0")

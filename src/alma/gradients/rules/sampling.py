"""Random draws whose parameters depend on the input."""

from typing import Any

from torch import Tensor

from alma.gradients import choices
from alma.gradients.rules.rule import Operation, Rule, Soft
from alma.gradients.twins import Twins


def _expected_value(op: Operation, result: Tensor, twins: Twins) -> Soft:
    return Soft("zero", op.args[0])


def _reparameterised(op: Operation, result: Tensor, twins: Twins) -> Soft:
    """Write a Gaussian sample as a function of its mean and deviation, as `rsample` does."""
    mean = op.given(0, "mean")
    std = op.given(1, "std", default=1.0)
    noise = ((result.detach() - mean) / std).detach().nan_to_num(0, 0, 0)
    return Soft("zero", mean + std * noise)


def _record_draw(op: Operation, result: Any, twins: Twins) -> None:
    """Treat a single draw as a pick among the log-probabilities."""
    chances = op.given(0, "input")
    if result.numel() and result.numel() * chances.shape[-1] == chances.numel():
        logits = chances.clamp(min=1e-20).log()
        report = op.site.reporter("cut")
        twins.put(result, choices.choice_among(logits, -1, result, lambda: None, report))


RULES = [
    Rule(("bernoulli", "poisson"), surrogate=_expected_value),
    Rule(("normal",), surrogate=_reparameterised),
    Rule(("multinomial",), record=_record_draw),
]

"""Test a gradient against what random noise really does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from alma.errors import AlmaError, is_out_of_memory
from alma.model import Trace
from alma.rows import generator_for, row_norm, row_sum

T = TypeVar("T")

SOUND = 0.7
"""A gradient that predicts this share of the output's change under noise needs no help."""
BLIND = 0.05
"""A gradient that predicts a smaller share of the output's change than this is of no use."""
_LAST_PLACES = 4
"""The rounding error that is allowed for in an input or an output, in units of its last place."""


@dataclass(frozen=True)
class Trial:
    gradient: Tensor
    predicted: float
    """The share of the output's change under noise that the gradient accounts for."""
    by_row: Tensor
    """The same for each input, or NaN where noise changed nothing."""
    change: Tensor
    """That of the output, along which the `gradient` was taken."""

    @property
    def flows(self) -> bool:
        return bool(self.gradient.any())

    @property
    def serves_every_row(self) -> bool:
        """Whether the gradient predicts the change well for each input, and not just in total,
        where a few inputs that move a lot can hide the rest."""
        return self.predicted > SOUND and not (self.by_row <= SOUND).any()


def attempt(
    run: Callable[[Tensor], Trace], clean: Tensor, noisy: Tensor, reference: Trace
) -> Trial | None:
    """Differentiate one pass along the change that noise caused. None if that raises."""
    return failures_as_none(_trial, run, clean, noisy, reference)


def failures_as_none(work: Callable[..., T], *args: Any) -> T | None:
    """Run a pass that the model may refuse, for reasons other than memory."""
    try:
        return work(*args)
    except Exception as error:
        if isinstance(error, AlmaError) or is_out_of_memory(error):
            raise
        return None


def _trial(run: Callable[[Tensor], Trace], clean: Tensor, noisy: Tensor, reference: Trace) -> Trial:
    images = noisy.clone().requires_grad_()
    trace = run(images)
    ends = [(() if t.ends_in_readings else t.ends) + t.readings for t in (trace, reference)]
    pairs = list(zip(*ends, strict=True))
    changes = [(now.detach() - before).nan_to_num(0, 0, 0) for now, before in pairs]
    energies = torch.stack([_by_row(change.square(), len(clean)) for change in changes]).sum(0)
    if (
        not energies.any()
    ):  # noise flipped nothing, so any direction will show whether a gradient flows
        draws = generator_for("direction")
        changes = [torch.randn(c.shape, generator=draws).to(c) for c in changes]
    terms = [now * c for (now, _), c in zip(pairs, changes, strict=True)]
    along = torch.stack([term.sum() for term in terms])
    gradient = input_gradient(along.sum(), images).nan_to_num(0, 0, 0)
    promised = row_sum(gradient * (noisy - clean))
    # A model can cancel the noise, as a mean does signs that balance. What is left is rounding,
    # which no gradient predicts, so it counts as no change.
    cancelled = torch.maximum(energies, promised.abs()) < _rounding(terms, gradient, noisy)
    energies, promised = energies.masked_fill(cancelled, 0), promised.masked_fill(cancelled, 0)
    energy = float(energies.sum())
    by_row = (promised / energies).where(energies > 0, torch.nan)
    predicted = float(promised.sum()) / energy if energy else BLIND
    return Trial(gradient, predicted, by_row, changes[0])


def _rounding(terms: list[Tensor], gradient: Tensor, inputs: Tensor) -> Tensor:
    """Return how far rounding could move each row's sum of `terms`, which has this `gradient`."""
    last_place = torch.finfo(torch.promote_types(inputs.dtype, torch.float32)).eps
    of_outputs = sum(_by_row(term.detach().abs(), len(inputs)) for term in terms)
    of_inputs = row_norm(gradient * inputs)
    return _LAST_PLACES * last_place * (of_inputs + of_outputs).nan_to_num(0, 0, 0)


def _by_row(values: Tensor, rows: int) -> Tensor:
    """Sum each input's share. A tensor that has no row for each is shared out evenly."""
    if values.numel() % rows or not values.numel():
        return values.sum().expand(rows) / rows
    return values.reshape(rows, -1).sum(1)


def input_gradient(loss: Tensor, images: Tensor) -> Tensor:
    """Return the gradient with respect to `images`, which is zero where the graph is cut."""
    if not loss.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(loss, images, allow_unused=True)
    return torch.zeros_like(images) if gradient is None else gradient

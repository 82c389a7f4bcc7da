"""Learn what a step outside PyTorch does, by handing it values of our own."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from alma.errors import tolerating
from alma.gradients import outside
from alma.gradients.blocker import Blocker
from alma.gradients.sites import Key, OutsideStep, Relaxation, Sites
from alma.gradients.survey import Survey
from alma.model import Trace
from alma.rows import generator_for

Pass = Callable[[Sites], Trace]
"""Runs the model on the clean sample."""

_TABLE_SIZE = 4096
_MOST_PASSES = 32


class _Probe(Sites):
    """Hands the step at `key` other values than the model's, and collects its answers."""

    def __init__(self, survey: Survey, key: Key, values: Callable[[Tensor], Tensor]) -> None:
        super().__init__(survey.measured, Relaxation(torch.ones(1)), False)
        self._key, self._values = key, values
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def leaves(self, key: Key, tensor: Tensor) -> Tensor | None:
        return self._values(tensor.detach()).to(tensor) if key == self._key else None

    def arrives(self, key: Key, source: Tensor, result: Tensor) -> OutsideStep | None:
        self.pairs += [(source.flatten(), result.flatten())] if key == self._key else []
        return None


def examine_closed_places(survey: Survey, run: Pass) -> list[Blocker]:
    """Examine the places where a tensor left PyTorch, or where code ran that we cannot watch.

    A step whose result came back is measured, so that it can get a surrogate. The others are
    returned as unrepaired blockers, unless the output does not depend on them.
    """
    unexplained = []
    for key, blocker in survey.closed.items():
        if key in survey.returned:
            step = survey.measured.outside[key] = _measured(survey, key, run)
            if step.table is not None and key in survey.candidates:
                survey.candidates[key] = replace(blocker, kind="cut")
        elif key not in survey.left or _matters(survey, key, run):
            unexplained.append(replace(blocker, repaired=False))
    return unexplained


def _measured(survey: Survey, key: Key, run: Pass) -> OutsideStep:
    source, result = map(torch.cat, zip(*survey.returned[key], strict=True))
    step = outside.measured_step(source, result)
    if not outside.is_monotone(source, result):
        return step
    low, high = float(source.min()), float(source.max())
    if low < 0:  # values that are never negative, such as pixels, may have to stay in their range
        low, high = low - (high - low) / 2, high + (high - low) / 2
    draws = generator_for("probe")
    probe = _Probe(survey, key, lambda t: low + (high - low) * torch.rand(t.shape, generator=draws))
    with tolerating(Exception):  # the step may refuse our values
        for _ in range(min(math.ceil(2 * _TABLE_SIZE / len(source)), _MOST_PASSES)):
            run(probe)
        tried = (torch.cat(side)[:_TABLE_SIZE] for side in zip(*probe.pairs, strict=True))
        table = outside.tabulated(step, *tried)
        misses = (table.look_up(source) - result).abs() > 0.01 * result.std()
        return table if misses.float().mean() < 0.05 else step
    return step


def _matters(survey: Survey, key: Key, run: Pass) -> bool:
    """Whether the output depends on the tensor that left PyTorch, which may only be logged."""
    extremes = survey.left[key].min().item(), survey.left[key].max().item()
    others: list[Callable[[Tensor], Tensor]] = [torch.clone, torch.zeros_like]
    others += [partial(torch.full_like, fill_value=end) for end in extremes]
    with tolerating(Exception):
        first, *rest = (run(_Probe(survey, key, values)).ends for values in others)
        pairs = (pair for ends in rest for pair in zip(first, ends, strict=True))
        return not all(torch.allclose(*pair, equal_nan=True) for pair in pairs)
    return True

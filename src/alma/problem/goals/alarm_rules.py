"""How a detector turns the scores of its windows into alarms."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from alma.errors import AlmaError, first_line, raise_if_out_of_memory

_MOST_SCORES = 100_000
_VALUES_AT_ONCE = 2**22
_ALIKE = 0.03
"""Scores within about this share of the deciding one are moved together with it."""


class AlarmRule:
    """Turns scores into the series that is set against the threshold.

    Both are incidents × windows, and `counts` says how many each incident has. A value stands at
    the last window that it reads. Where no alarm can be raised, the series is −∞.
    """

    span: int | None = 1
    """How many scores in a row one alarm reads, if that is known."""
    words = "one score"
    adds_up = False
    """Whether a score counts by its size, and not just by its side of the threshold."""

    def series(self, scores: Tensor, counts: Tensor) -> Tensor:
        assert self.span is not None
        if scores.shape[1] < self.span:
            return torch.full_like(scores, -math.inf)
        series = pad(self._of_each(scores), (self.span - 1, 0), value=-math.inf)
        places = torch.arange(scores.shape[1], device=scores.device)
        return series.where(places < counts[:, None], -math.inf)

    def shares(self, scores: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        """Pass each value's weight in a loss on to the scores that decide it."""
        return weights

    def _of_each(self, scores: Tensor) -> Tensor:
        return scores


@dataclass(frozen=True)
class Mean(AlarmRule):
    span: int
    adds_up = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "words", f"the mean of {self.span} scores in a row")

    def _of_each(self, scores: Tensor) -> Tensor:
        return scores.unfold(1, self.span, 1).mean(2)

    def shares(self, scores: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        return self._of_each(pad(weights, (0, self.span - 1)))


@dataclass(frozen=True)
class SomeOf(AlarmRule):
    """So many scores pass the threshold just when the `needed`-th largest does."""

    span: int
    needed: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "words", f"{self.needed} of {self.span} scores in a row")

    def _of_each(self, scores: Tensor) -> Tensor:
        return torch.cat([self._deciding(runs) for _, runs in self._runs(scores)], 1)

    def shares(self, scores: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(scores)
        for first, runs in self._runs(scores):
            deciding = self._deciding(runs)[..., None]
            nearness = (-(runs - deciding).abs() / (_ALIKE * deciding.abs() + 1e-30)).softmax(2)
            parts = nearness * weights[:, first + self.span - 1 :][:, : runs.shape[1], None]
            places = torch.arange(first, first + runs.shape[1] + self.span - 1, device=runs.device)
            total.index_add_(1, places.unfold(0, self.span, 1).flatten(), parts.flatten(1))
        return total

    def _deciding(self, runs: Tensor) -> Tensor:
        return runs.kthvalue(self.span - self.needed + 1, 2).values

    def _runs(self, scores: Tensor) -> Iterator[tuple[int, Tensor]]:
        runs, size = scores.unfold(1, self.span, 1), _VALUES_AT_ONCE // (len(scores) * self.span)
        for first in range(0, runs.shape[1], max(size, 1)):
            yield first, runs[:, first : first + max(size, 1)]


class OwnRule(AlarmRule):
    """A function of one incident's scores. What it returns ends where they do."""

    span = None

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.words = f"a value of {getattr(function, '__name__', 'the alarm rule')}"

    def series(self, scores: Tensor, counts: Tensor) -> Tensor:
        found = []
        for own, count in zip(scores, counts.tolist(), strict=True):
            values = self.of_incident(own[:count])
            found.append(pad(values, (count - len(values), len(own) - count), value=-math.inf))
        return torch.stack(found)

    def shares(self, scores: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = scores.detach().requires_grad_()
            series = self.series(leaf, counts)
            if series.requires_grad:
                (shares,) = torch.autograd.grad(series, leaf, weights)
                if shares.any():
                    return shares
        raise AlmaError(
            "The alarm rule has no gradient, so the search cannot tell which scores to move. "
            "Compute it with PyTorch operations, and leave the comparison with the threshold out."
        )

    def of_incident(self, scores: Tensor) -> Tensor:
        try:
            values = self.function(scores.clone())
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise_if_out_of_memory(error)
            raise AlmaError(
                f"The alarm rule failed on {len(scores):,} scores ({first_line(error)}). It gets "
                "one incident's scores as a tensor, and must use PyTorch operations."
            ) from error
        is_series = isinstance(values, Tensor) and values.is_floating_point() and values.ndim < 2
        if not is_series or values.numel() > len(scores):
            raise AlmaError(
                "The alarm rule must return a tensor of floats, with at most one value for each "
                "score. alma sets those against the threshold."
            )
        return values.reshape(-1).to(scores)


def rule_named(given: str | Callable[[Tensor], Tensor] | None) -> AlarmRule:
    if given is None:
        return AlarmRule()
    if callable(given):
        return OwnRule(given)
    text = re.sub(r"\s", "", str(given).lower())
    some, mean = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text), re.fullmatch(r"mean:(\d{1,6})", text)
    if some and 1 <= int(some[1]) <= int(some[2]) <= _MOST_SCORES:
        return SomeOf(int(some[2]), int(some[1]))
    if mean and 1 <= int(mean[1]) <= _MOST_SCORES:
        return Mean(int(mean[1]))
    raise AlmaError(
        f"The alarm rule is {given!r}. Give 3/5 for three of five scores in a row, mean:3 for the "
        f"mean of three, or a function. It may read up to {_MOST_SCORES:,} scores."
    )

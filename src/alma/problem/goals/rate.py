"""The goal of making a codec spend more bits."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Trace, Tracer
from alma.model.nested import tensors_in
from alma.problem.goals.goal import Clean, Goal
from alma.problem.goals.words import Phrases
from alma.rows import row_sum

_REMEDY = "Give alma.goals.Rate(likelihoods=function), which picks them from what it returns."


class Rate(Goal):
    """Raise the bits per pixel, −Σ log₂ p / (height × width), of the model's own likelihoods.

    They are the entry `likelihoods` of what the model returns, or what `likelihoods(returned)`
    gives: a tensor, or a dict or list of them, with one row per input.
    """

    name, quantity, unit = "rate", "bit rate", "bits per pixel"
    phrases = Phrases(label="{unit}")

    def __init__(
        self, likelihoods: Callable[[Any], Any] | None = None, threshold: float | None = None
    ) -> None:
        if not (likelihoods is None or callable(likelihoods)):
            raise AlmaError(f"likelihoods is not a function. {_REMEDY}")
        super().__init__(threshold)
        self.likelihoods = likelihoods

    def fitted(self, tracer: Tracer, samples: Samples) -> Goal:
        for part in self._parts(self.tried(tracer, samples)):
            if not ((part >= 0) & (part <= 1.001)).all():
                raise AlmaError(
                    "The model's likelihoods do not lie between 0 and 1. If they are logarithms, "
                    "give alma.goals.Rate(likelihoods=function), which returns their exp()."
                )
        if len(samples.shape) == 3:
            return self
        goal = copy.copy(self)
        goal.unit = "bits per sample"
        return goal

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        least, shape = torch.finfo(torch.float32).tiny, attacked.input.shape
        bits = [-row_sum(part.float().clamp(min=least).log2()) for part in self._parts(attacked)]
        return (torch.stack(bits).sum(0) / math.prod(shape[2:] or shape[1:]),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return attacked.readings[0]

    def details(self, attacked: Trace, clean: Clean) -> dict[str, Tensor]:
        passes, model = {"real_score": attacked, "real_clean_score": clean}, clean.tracer.model
        bits = {name: model.stream_bits(trace.received) for name, trace in passes.items()}
        pixels = math.prod(clean.input.shape[2:] or clean.input.shape[1:])
        return {name: count / pixels for name, count in bits.items() if count is not None}

    def _parts(self, trace: Trace) -> list[Tensor]:
        found = (self.likelihoods or _named)(trace.returned)
        parts, count = list(tensors_in(found)), len(trace.input)
        if not parts:
            raise AlmaError(
                f"The goal rate needs likelihoods, and the model returns none. {_REMEDY}"
            )
        if any(part.shape[:1] != (count,) for part in parts):
            raise AlmaError(f"The model's likelihoods do not have one row per input. {_REMEDY}")
        return parts


def _named(returned: Any) -> Any:
    """Find the entry called likelihoods, however deep it lies."""
    if isinstance(returned, Mapping):
        own, members = returned.get("likelihoods"), list(returned.values())
    else:
        own = getattr(returned, "likelihoods", None)
        members = list(returned) if isinstance(returned, tuple | list) else []
    return [_named(member) for member in members] if own is None else own

"""Steer the output, or the latent, to that of another picture."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alma.data import DataOptions, Samples, open_samples
from alma.data.samples import fit, to_channels
from alma.errors import AlmaError, choose
from alma.model import Trace, Tracer, Wanted
from alma.problem.goals.goal import Clean, Goal
from alma.rows import row_norm


class Target(Goal):
    """Lower ‖Y(x′) − Y(picture)‖₂, or with `at="latent"`, ‖φ(x′) − φ(picture)‖₂.

    `picture` is one for all inputs or one for each, in any form that data may have. It is
    centre-cropped and resized to each input's size, and does not pass through `through`.
    """

    higher_is_worse = False
    steers = True
    target: str
    """Identifies the pictures, once they are read."""
    _targets: Samples

    def __init__(self, picture: Any, at: str = "output", threshold: float | None = None) -> None:
        super().__init__(threshold)
        choose("at", at, ("output", "latent"))
        self._picture, self.at = picture, at
        self.name = "target" if at == "output" else "target-latent"
        self.quantity = f"distance to the target’s {at}"
        self.wanted = Wanted(output=at == "output", latents=at == "latent")

    def fitted(self, tracer: Tracer, samples: Samples) -> Goal:
        given: Any = self._picture
        shape = tuple(getattr(given, "shape", ()))
        is_picture = samples.are_pictures and len(shape) == 3 and {shape[0], shape[2]} & {1, 3}
        if shape == samples.shape or is_picture:
            given = given[None]
        reading = DataOptions(samples.bounded, mixed_sizes=True, sample_rate=samples.sample_rate)
        targets = open_samples(given, reading)
        if len(targets) not in (1, len(samples)):
            raise AlmaError(
                f"There are {len(targets)} targets for {len(samples)} inputs. "
                "Give one for all, or one for each."
            )
        if targets.shape != samples.shape and not (targets.are_pictures and samples.are_pictures):
            raise AlmaError(
                f"The target has shape {targets.shape}. Give one like an input, {samples.shape}."
            )
        goal = copy.copy(self)
        goal._targets, goal.files, goal.target = targets, tuple(targets.files), targets.digest()
        goal.tried(tracer, samples)
        return goal

    @property
    def is_for_each_input(self) -> bool:
        return len(self._targets) > 1

    def only(self, indices: Sequence[int]) -> Goal:
        goal = copy.copy(self)
        goal._targets = self._targets.subset(indices) if len(self._targets) > 1 else self._targets
        return goal

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        if clean.readings:
            return clean.readings
        rows = clean.indices if len(self._targets) > 1 else [0]
        pictures = torch.cat([self._shaped(row, clean.input) for row in rows])
        pictures = pictures.to(clean.input).expand_as(clean.input)
        return (self._steered(clean.tracer.direct().trace(pictures, self.wanted, clean.seeds)),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return row_norm(self._steered(attacked) - clean.readings[0])

    def details(self, attacked: Trace, clean: Clean) -> dict[str, Tensor]:
        rows = (index % len(self._targets) for index in clean.indices)
        return {"target": torch.cat([self._shaped(row, clean.input) for row in rows])}

    def _steered(self, trace: Trace) -> Tensor:
        if self.at == "output":
            return trace.output
        return torch.cat([z.reshape(len(z), -1) for z in trace.latents], 1).to(trace.input)

    def _shaped(self, row: int, like: Tensor) -> Tensor:
        target = self._targets.take([row])
        if target.shape[1:] == like.shape[1:]:
            return target
        return fit(to_channels(target, like.shape[1]), (like.shape[2], like.shape[3]))

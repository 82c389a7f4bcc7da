"""What a search sees of one batch: a gradient for each method, and a score for each point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from alma.gradients import Diagnosis, Relaxation
from alma.gradients.trials import input_gradient
from alma.model import Trace, Tracer, Wanted
from alma.rows import derive_seed, row_sum
from alma.search.execution import Execution
from alma.search.methods import Method
from alma.threats.threat import Region, Threat


class Landscape(Protocol):
    @property
    def region(self) -> Region: ...

    @property
    def noisy(self) -> bool:
        """Whether each gradient is of another draw or minibatch, and so gives no score."""

    def slope(
        self, delta: Tensor, method: Method, relaxation: Relaxation, coarse: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Return the exact score, if this pass gives it, and the gradient."""

    def judge(self, delta: Tensor) -> Tensor:
        """Return the score of each row."""

    def select(self, rows: Tensor) -> "Landscape":
        """Return the same problem for some of the rows."""


@dataclass(frozen=True)
class Terrain:
    """What all batches of one attack share."""

    tracer: Tracer
    threat: Threat
    diagnosis: Diagnosis
    execution: Execution
    seed: int
    judging_draws: int
    """How many fixed draws of a random model decide between two points."""


@dataclass
class PerImage:
    """One perturbation for each image. Clean passes are computed once, and kept."""

    terrain: Terrain
    clean: Tensor
    indices: Sequence[int]
    steps_taken: int = 0
    _references: dict[tuple[Wanted, object], Trace] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.clean = self.terrain.execution.arrange(self.clean)
        self._region = self.terrain.threat.around(self.clean)

    @property
    def region(self) -> Region:
        return self._region

    @property
    def noisy(self) -> bool:
        return self.terrain.tracer.random

    def slope(
        self, delta: Tensor, method: Method, relaxation: Relaxation, coarse: bool
    ) -> tuple[Tensor | None, Tensor]:
        terrain, wanted = self.terrain, method.objective.wanted
        self.steps_taken += 1
        draw = self.steps_taken if self.noisy else None
        reference, seeds = self._reference(wanted, draw), self._seeds(draw)
        images = (self.clean + delta).requires_grad_()
        coarse = coarse and terrain.execution.bfloat16
        with torch.autocast(images.device.type, torch.bfloat16, enabled=coarse):
            if method.repaired:
                trace = terrain.diagnosis.trace(terrain.tracer, images, wanted, seeds, relaxation)
            else:
                trace = terrain.tracer.trace(images, wanted, seeds)
        value = method.objective(trace, reference)
        # The root makes a universal perturbation raise the mean distance, not its largest squares.
        gradient = input_gradient((value * (value.detach() + 1e-30).rsqrt()).sum(), images)
        if self.noisy or coarse or relaxation.softness or not wanted.output:
            return None, gradient
        return _score(trace.ends()[0].detach(), reference.ends()[0]), gradient

    def judge(self, delta: Tensor) -> Tensor:
        draws = (
            [("judge", draw) for draw in range(self.terrain.judging_draws)]
            if self.noisy
            else [None]
        )
        scores = [
            _score(
                self.terrain.tracer.reconstruct(self.clean + delta, self._seeds(draw)),
                self._reference(Wanted(), draw).ends()[0],
            )
            for draw in draws
        ]
        return torch.stack(scores).mean(0)

    def select(self, rows: Tensor) -> "PerImage":
        references = {key: kept.map(lambda t: t[rows]) for key, kept in self._references.items()}
        indices = [self.indices[row] for row in rows.tolist()]
        return PerImage(self.terrain, self.clean[rows], indices, self.steps_taken, references)

    def _seeds(self, draw: object) -> list[int]:
        if not self.noisy:
            return []
        return [derive_seed(self.terrain.seed, "search", index, draw) for index in self.indices]

    def _reference(self, wanted: Wanted, draw: object) -> Trace:
        if (wanted, draw) in self._references:
            return self._references[wanted, draw]
        with torch.no_grad():
            trace = self.terrain.tracer.trace(self.clean, wanted, self._seeds(draw))
        if not isinstance(draw, int):  # a step's own draw never comes again
            self._references[wanted, draw] = trace
        return trace


def _score(output: Tensor, reference: Tensor) -> Tensor:
    # An input that makes the model return NaN is the worst case, and must not be passed over.
    damage = row_sum((output - reference).square()).sqrt()
    return damage.nan_to_num(math.inf, math.inf)

"""One perturbation for many images, fitted by minibatches that workers may share."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.gradients import Relaxation
from alma.problem.threats.region import Region
from alma.rows import evenly_spaced, generator_for
from alma.search.batch import PerInput, StepCosts
from alma.search.losses import Loss
from alma.search.workers import Workers

MINIBATCH = 32
"""Inputs in one step, so that a step's cost does not grow with the data."""
_JUDGED = 64
"""The size of the fixed sample on which perturbations are compared. Minibatches differ too much
from each other for that."""
_MOST_FITTED = 1024
"""The most inputs to fit to. A default search draws each only about ten times as it is."""
_MOST_FITTED_VALUES = 2**26
"""The most values in the inputs to fit to, which are all held in memory. This is 256 MiB."""


def split(count: int, values_per_image: int) -> tuple[list[int], list[int]]:
    """Return the images to fit to (up to every second one), and the rest, which are scored."""
    if count < 2:
        raise AlmaError(
            "A universal perturbation is scored on images that it was not fitted to. "
            "Give at least 2 images, and preferably 100 or more."
        )
    most = max(MINIBATCH, min(_MOST_FITTED, _MOST_FITTED_VALUES // values_per_image))
    fitted = [2 * index for index in evenly_spaced(count // 2, most)]
    return fitted, sorted(set(range(count)) - set(fitted))


@dataclass
class Universal:
    """A `Batch` whose one row is the perturbation that all `images` share.

    The inputs of a minibatch do not depend on `batch_size` or on the number of workers.
    """

    first: PerInput
    """The first input alone, as the pattern for the other batches."""
    images: Tensor
    indices: Sequence[int]
    batch_size: int
    workers: Workers
    _whole: list[PerInput] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.region = self.first.problem.threat.shared(self.first.inputs)
        self.stops = False

    @property
    def costs(self) -> StepCosts:
        """A step is one of a whole minibatch."""
        own, count = self.first.costs, len(self.images)
        return StepCosts(own.slope, own.judge * min(count, _JUDGED) / min(count, MINIBATCH))

    def slope(
        self, delta: Tensor, loss: Loss, relaxation: Relaxation, draw: object, coarse: bool = False
    ) -> tuple[Tensor | None, Tensor]:
        rows = list(range(len(self.images)))
        if len(rows) > MINIBATCH:
            draws = generator_for(self.first.seed, "minibatch", draw)
            rows = torch.randperm(len(rows), generator=draws)[:MINIBATCH].tolist()
        total = torch.zeros_like(delta)
        for part in self._parts(rows):
            own = self._within_range(part, delta)
            each = Relaxation(relaxation.widths.expand(len(own)), relaxation.softness)
            _, gradient = part.slope(own, loss, each, draw, coarse)
            total += (gradient.nan_to_num(0, 0, 0) * (own == delta)).sum(0, keepdim=True)
        return None, self.workers.sum(total)

    def judge(self, delta: Tensor) -> Tensor:
        rows = evenly_spaced(len(self.images), _JUDGED)
        total = delta.new_zeros(1)
        for part in self._parts(rows):
            total += part.judge(self._within_range(part, delta)).sum()
        return self.workers.sum(total) / len(rows)

    def noise(self, *label: object) -> Tensor:
        return self.first.noise(*label)

    def select(self, rows: Tensor) -> "Universal":
        return self

    def within(self, region: Region) -> "Universal":
        narrower = copy.copy(self)
        narrower.region = region
        return narrower

    def _within_range(self, part: PerInput, delta: Tensor) -> Tensor:
        return delta.clamp(*part.region.box)

    def _parts(self, rows: list[int]) -> Iterator[PerInput]:
        """Yield this worker's share of `rows`, in batches. A share that never changes is kept."""
        if self._whole:
            yield from self._whole
            return
        own = self.workers.share(rows)
        for first in range(0, len(own), self.batch_size):
            batch = own[first : first + self.batch_size]
            images = self.images[batch].to(self.first.inputs.device)
            indices = [self.indices[row] for row in batch]
            region = self.first.problem.threat.around(images, indices)
            part = replace(self.first, inputs=images, indices=indices, region=region, shared=True)
            if len(self.images) <= MINIBATCH and len(batch) == len(own):
                self._whole.append(part)
            yield part

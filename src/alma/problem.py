"""Score a perturbation: in full precision, on the untouched model, on draws no search saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.model import Tracer
from alma.rows import derive_seed, generator_for, row_norm
from alma.threats.threat import Threat


@dataclass(frozen=True)
class Scorer:
    """Scores for the images with these `indices` in their data set."""

    tracer: Tracer
    clean: Tensor
    indices: Sequence[int]
    seed: int
    draws: int
    """How many draws the damage of a random model is averaged over."""

    def seeds(self, draw: int) -> list[int]:
        return [derive_seed(self.seed, "score", index, draw) for index in self.indices]

    def reconstruct(self, images: Tensor, draw: int = 0) -> Tensor:
        return self.tracer.reconstruct(images, self.seeds(draw))

    def damage(self, *attacked: Tensor) -> list[Tensor]:
        """Return ‖Y(x_adv) − Y(x)‖₂ (Eq. 2) for each batch given, averaged over shared draws."""
        draws = self.draws if self.tracer.random else 1
        totals = [self.clean.new_zeros(len(self.clean)) for _ in attacked]
        for draw in range(draws):
            reference = self.reconstruct(self.clean, draw)
            for total, images in zip(totals, attacked, strict=True):
                total += row_norm(self.reconstruct(images, draw) - reference)
        return [total / draws for total in totals]

    def noisy(self, threat: Threat) -> Tensor:
        """Add random noise that spends the whole budget: random signs, or a random direction."""
        shape = self.clean.shape[1:]
        draws = [
            torch.randn(shape, generator=generator_for(self.seed, "noise", i)) for i in self.indices
        ]
        return threat.apply(
            self.clean, threat.around(self.clean).at_full_budget(torch.stack(draws))
        )

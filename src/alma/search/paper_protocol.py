"""The ALMA authors' procedure, for comparing with their published figures and for nothing else.

It departs from ours in four ways. δ is rescaled to ‖δ‖∞ = c and trained by Adam at 10⁻⁴. x + δ is
min–max normalised over the batch, so a pixel can move by more than c. Damage is
‖x_adv − Y(x_adv)‖₂, ordinary reconstruction error included. Each distance treats the batch as one
vector, cosine is squared, and the clean and the attacked pass draw separate noise.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.gradients.trials import input_gradient
from alma.model import Trace
from alma.progress import Progress, part_of
from alma.rows import derive_seed, generator_for, row_max, row_norm, spread
from alma.search.campaign import Campaign
from alma.search.distances import cosine

RATE = 1e-4
STEPS = 3000


def perturbed(images: Tensor, delta: Tensor, eps: float, together: bool) -> Tensor:
    """Add the rescaled δ and normalise: over the batch if `together`, or else image by image."""
    moved = images + eps * delta / spread(row_max(delta.abs()) + 1e-30, delta)
    rows = moved.reshape(1 if together else len(moved), -1)
    low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
    return ((rows - low) / (high - low + 1e-30)).reshape(moved.shape)


@dataclass(frozen=True)
class PaperAttack:
    """Uses the campaign's model, data and objective. A per-image attack is a batch of one."""

    campaign: Campaign

    def run(self, progress: Progress) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield, batch by batch, the attacked images, their damage, and that of random signs."""
        campaign, size = self.campaign, self.campaign.batches.size
        universal, shared = campaign.settings.universal, None
        if universal:
            shared = self._fit(_batched(campaign.fitted, size), progress)
        batches = _batched(campaign.scored, size)
        for number, batch in enumerate(batches):
            scorer = campaign.scorer(batch)
            part = part_of(progress, number / len(batches), 1 / len(batches))
            delta = self._fit([batch], part) if shared is None else shared
            noise = torch.randn(delta.shape, generator=generator_for("noise", number)).sign()
            attacked, noisy = (self._perturbed(scorer.clean, d.to(delta)) for d in (delta, noise))
            damage, noise_damage = (row_norm(x - scorer.reconstruct(x)) for x in (attacked, noisy))
            yield attacked, damage, noise_damage

    def _perturbed(self, images: Tensor, delta: Tensor) -> Tensor:
        eps = self.campaign.attacker.threat.eps
        return perturbed(images, delta, eps, together=self.campaign.settings.universal)

    def _fit(self, batches: list[Sequence[int]], progress: Progress) -> Tensor:
        campaign = self.campaign
        tracer, settings = campaign.tracer, campaign.settings
        objective = campaign.attacker.methods[0].objective
        if objective.distance is cosine:
            objective = replace(objective, distance=lambda a, b: cosine(a, b).square())
        images = [campaign.scorer(batch).clean for batch in batches]
        start = torch.rand(
            (1, *images[0].shape[1:]), generator=generator_for(settings.seed, "paper")
        )
        start = (2 * start - 1).to(images[0]) * campaign.attacker.threat.eps
        delta = (
            (start if settings.universal else start.expand_as(images[0])).clone().requires_grad_()
        )
        adam = torch.optim.Adam([delta], lr=RATE, maximize=True)

        def trace(batch: Tensor, *label: object) -> Trace:
            seeds = [derive_seed(settings.seed, *label, row) for row in range(len(batch))]
            found = tracer.trace(batch, objective.wanted, seeds)
            return found.map(lambda t: t.reshape(1, -1)) if settings.universal else found

        for step in range(settings.budget):
            clean = images[step % len(images)]
            with torch.no_grad():
                reference = trace(clean, step, "clean")
            value = objective(trace(self._perturbed(clean, delta), step, "attacked"), reference)
            delta.grad = input_gradient(value.sum(), delta).nan_to_num(0, 0, 0)
            adam.step()
            progress((step + 1) / settings.budget)
        return delta.detach()


def _batched(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]

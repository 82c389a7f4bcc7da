"""The ALMA authors' procedure, for comparing with their published figures and for nothing else.

It departs from ours in five ways. δ is rescaled to ‖δ‖∞ = c and trained by Adam at 10⁻⁴. x + δ is
min–max normalised over the batch, so a pixel can move by more than c. Damage is
‖x_adv − Y(x_adv)‖₂, ordinary reconstruction error included. Each distance treats the batch as one
vector, cosine is squared, and the clean and the attacked pass draw separate noise. And their output
attack is not their Eq. 2: it compares Y(x_adv) with x_adv, and not with Y(x).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from alma.gradients.trials import input_gradient
from alma.model import Trace
from alma.paper.objectives.distances import cosine
from alma.progress import Progress, part_of
from alma.rows import derive_seed, generator_for, row_max, row_norm, spread
from alma.search.attack import Attack
from alma.search.losses import objective_for
from alma.search.outcome import Outcome

RATE = 1e-4
"""From the authors' code. The paper gives neither a rate nor a number of steps."""
STEPS = 3000
"""Ours, to fit a CPU. Their code takes about 243,000."""


def perturbed(images: Tensor, delta: Tensor, eps: float, together: bool) -> Tensor:
    """Add the rescaled δ and normalise: over the batch if `together`, or else image by image."""
    moved = images + eps * delta / spread(row_max(delta.abs()) + 1e-30, delta)
    rows = moved.reshape(1 if together else len(moved), -1)
    low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
    return ((rows - low) / (high - low + 1e-30)).reshape(moved.shape)


class Fit:
    """Adam on δ, a step at a time. A per-image attack treats each image as a batch of one.

    `against_input` makes the output objective the authors' own.
    """

    def __init__(self, attack: Attack, batches: list[Sequence[int]], against_input: bool) -> None:
        self.attack, self.batches, self.against_input = attack, batches, against_input
        self.images = [attack.inputs(batch) for batch in batches]
        settings, first = attack.settings, self.images[0]
        self.objective = objective_for(attack.problem.tracer, settings, attack.inputs([0]))
        if self.objective.distance is cosine:
            self.objective = replace(self.objective, distance=lambda a, b: cosine(a, b).square())
        start = torch.rand((1, *first.shape[1:]), generator=generator_for(settings.seed, "paper"))
        start = (2 * start - 1).to(first) * attack.problem.threat.eps
        if not settings.universal:
            start = start.expand_as(first)
        self.delta = start.clone().requires_grad_()
        self.adam = torch.optim.Adam([self.delta], lr=RATE, maximize=True)
        self.taken = 0

    def step(self) -> None:
        clean = self.images[self.taken % len(self.images)]
        moved = self.moved(clean)
        attacked = self._trace(moved, "attacked")
        if self.against_input:
            value = self.objective.distance(attacked.output, moved.reshape(attacked.output.shape))
        else:
            value = self.objective(attacked, self.reference(clean))
        self.delta.grad = input_gradient(value.sum(), self.delta).nan_to_num(0, 0, 0)
        self.adam.step()
        self.taken += 1

    def moved(self, clean: Tensor) -> Tensor:
        eps, universal = self.attack.problem.threat.eps, self.attack.settings.universal
        return perturbed(clean, self.delta, eps, universal)

    def reference(self, clean: Tensor) -> Trace:
        with torch.no_grad():
            return self._trace(clean, "clean")

    def _trace(self, images: Tensor, label: str) -> Trace:
        settings = self.attack.settings
        seeds = [derive_seed(settings.seed, self.taken, label, row) for row in range(len(images))]
        tracer = self.attack.problem.tracer.on(self.batches[self.taken % len(self.batches)])
        found = tracer.trace(images, self.objective.wanted, seeds)
        return found.map(lambda t: t.reshape(1, -1)) if settings.universal else found


def paper_attack(attack: Attack, against_input: bool, progress: Progress) -> Iterator[Outcome]:
    """Yield each batch with the authors' damage, and that of random signs, as its score."""
    size, universal = attack.batches.size, attack.settings.universal
    eps, steps = attack.problem.threat.eps, attack.settings.budget

    def fitted(batches: list[Sequence[int]], progress: Progress) -> Tensor:
        fit = Fit(attack, batches, against_input)
        while fit.taken < steps:
            fit.step()
            progress(fit.taken / steps)
        return fit.delta.detach()

    shared = fitted(batched(attack.fitted, size), progress) if universal else None
    batches = batched(attack.scored, size)
    for number, batch in enumerate(batches):
        part = part_of(progress, number / len(batches), 1 / len(batches))
        clean = attack.inputs(batch)
        delta = fitted([batch], part) if shared is None else shared
        noise = torch.randn(delta.shape, generator=generator_for("noise", number)).sign()
        errors = []
        for change in (noise.to(delta), delta):
            moved = perturbed(clean, change, eps, universal)
            outcome = attack.measure(clean, batch, moved)
            errors.append(row_norm(moved - outcome.examples.attacked_output))
        noisy, error = errors
        theirs = replace(outcome.scores, damage=error, score=error)
        yield replace(outcome, scores=replace(theirs, noise_damage=noisy, noise_score=noisy))


def batched(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]

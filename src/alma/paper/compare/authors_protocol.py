"""The ALMA authors' procedure, for comparing with their published figures and for nothing else.

It departs from ours in four ways. δ is rescaled to ‖δ‖∞ = c and trained by Adam at 10⁻⁴. x + δ is
min–max normalised over the batch, so a pixel can move by more than c. Damage is
‖x_adv − Y(x_adv)‖₂, ordinary reconstruction error included. Each distance treats the batch as one
vector, cosine is squared, and the clean and the attacked pass draw separate noise.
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
STEPS = 3000
"""The rate and the steps are the paper's own."""


def perturbed(images: Tensor, delta: Tensor, eps: float, together: bool) -> Tensor:
    """Add the rescaled δ and normalise: over the batch if `together`, or else image by image."""
    moved = images + eps * delta / spread(row_max(delta.abs()) + 1e-30, delta)
    rows = moved.reshape(1 if together else len(moved), -1)
    low, high = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
    return ((rows - low) / (high - low + 1e-30)).reshape(moved.shape)


def paper_attack(attack: Attack, progress: Progress) -> Iterator[Outcome]:
    """Yield each batch with the authors' damage, and that of random signs, as its score."""
    size, universal = attack.batches.size, attack.settings.universal
    shared = _fit(attack, _batched(attack.fitted, size), progress) if universal else None
    batches = _batched(attack.scored, size)
    for number, batch in enumerate(batches):
        part = part_of(progress, number / len(batches), 1 / len(batches))
        clean = attack.inputs(batch)
        delta = _fit(attack, [batch], part) if shared is None else shared
        noise = torch.randn(delta.shape, generator=generator_for("noise", number)).sign()
        errors = []
        for change in (noise.to(delta), delta):
            moved = perturbed(clean, change, attack.problem.threat.eps, universal)
            outcome = attack.measure(clean, batch, moved)
            errors.append(row_norm(moved - outcome.examples.attacked_output))
        noisy, error = errors
        theirs = replace(outcome.scores, damage=error, score=error)
        yield replace(outcome, scores=replace(theirs, noise_damage=noisy, noise_score=noisy))


def _fit(attack: Attack, batches: list[Sequence[int]], progress: Progress) -> Tensor:
    """A per-image attack treats each image as a batch of one."""
    tracer, settings, eps = attack.problem.tracer, attack.settings, attack.problem.threat.eps
    images = [attack.inputs(batch) for batch in batches]
    objective = objective_for(tracer, settings, attack.inputs([0]))
    if objective.distance is cosine:
        objective = replace(objective, distance=lambda a, b: cosine(a, b).square())
    start = torch.rand((1, *images[0].shape[1:]), generator=generator_for(settings.seed, "paper"))
    start = (2 * start - 1).to(images[0]) * eps
    delta = (start if settings.universal else start.expand_as(images[0])).clone().requires_grad_()
    adam = torch.optim.Adam([delta], lr=RATE, maximize=True)

    def trace(batch: Tensor, step: int, label: str) -> Trace:
        seeds = [derive_seed(settings.seed, step, label, row) for row in range(len(batch))]
        found = tracer.on(batches[step % len(batches)]).trace(batch, objective.wanted, seeds)
        return found.map(lambda t: t.reshape(1, -1)) if settings.universal else found

    for step in range(settings.budget):
        clean = images[step % len(images)]
        with torch.no_grad():
            reference = trace(clean, step, "clean")
        attacked = trace(perturbed(clean, delta, eps, settings.universal), step, "attacked")
        delta.grad = input_gradient(objective(attacked, reference).sum(), delta).nan_to_num(0, 0, 0)
        adam.step()
        progress((step + 1) / settings.budget)
    return delta.detach()


def _batched(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[first : first + size] for first in range(0, len(indices), size)]

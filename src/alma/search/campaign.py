"""Attack a whole data set at one budget, batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.data import Samples
from alma.model import Tracer
from alma.problem import Scorer
from alma.progress import Progress, part_of, silent
from alma.results import AttackResult
from alma.search.attacker import Attacker, Found
from alma.search.batches import Batches
from alma.search.landscape import Landscape, PerImage
from alma.search.settings import Settings
from alma.search.universal import Universal, split
from alma.search.workers import Workers
from alma.threats.threat import Threat

Search = Callable[[Landscape, Sequence[int]], Found]
"""From a landscape, and the numbers of its rows, to their perturbations."""


@dataclass(frozen=True)
class Attacked:
    """One batch, with its legal adversarial images and their scores."""

    scorer: Scorer
    adversarial: Tensor
    damage: Tensor
    noise_damage: Tensor
    methods: list[str]


class Campaign:
    def __init__(
        self, tracer: Tracer, samples: Samples, settings: Settings, eps: float, batches: Batches
    ) -> None:
        self.tracer, self.samples, self.settings, self.batches = tracer, samples, settings, batches
        self.attacker = Attacker(tracer, settings, eps, samples.probe(), len(samples))
        self.fitted: list[int] = []
        self.scored: Sequence[int] = range(len(samples))
        if settings.universal:
            self.fitted, self.scored = split(len(samples), samples.values_each)
        self.shared: Found | None = None
        """The universal perturbation, once it is fitted."""

    def fit_universal(self, workers: Workers, search: Search) -> Found:
        images, terrain = self.samples.take(self.fitted), self.attacker.terrain

        def fit() -> Found:
            return search(Universal(terrain, images, self.fitted, self.batches.size, workers), [0])

        # A worker that started over by itself would be out of step with the others' sums.
        return self.batches.retrying(fit) if workers.count == 1 else fit()

    def fit_shared(self, workers: Workers, progress: Progress) -> Found:
        self.shared = self.fit_universal(workers, lambda on, _: self.attacker.search(on, progress))
        return self.shared

    def attack(self, indices: Sequence[int], progress: Progress = silent) -> Iterator[Attacked]:
        done = 0

        def search(landscape: Landscape, batch: Sequence[int]) -> Found:
            part = part_of(progress, done / len(indices), len(batch) / len(indices))
            return self.shared or self.attacker.search(landscape, part)

        for attacked in self._per_batch(indices, search):
            done += len(attacked.damage)
            progress(done / len(indices))
            yield attacked

    def try_out(self, indices: Sequence[int], search: Search) -> tuple[Tensor, Tensor]:
        """Return the damage that another search, and that noise, does to some of the images."""
        if self.settings.universal:
            found = self.fit_universal(Workers(), search)
            return self.replay(indices, lambda _: found.delta)
        return _scores(self._per_batch(indices, search))

    def replay(
        self, indices: Sequence[int], delta: Callable[[Sequence[int]], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the damage of given perturbations, and of noise."""
        return _scores(self._per_batch(indices, lambda _, batch: Found(delta(batch), ["given"])))

    def _per_batch(self, indices: Sequence[int], search: Search) -> Iterator[Attacked]:
        def work(batch: list[int]) -> Attacked:
            scorer = self.scorer(batch)
            landscape = PerImage(self.attacker.terrain, scorer.clean, batch)
            return self._scored(scorer, search(landscape, batch))

        return self.batches.over(indices, work)

    def scorer(self, indices: Sequence[int]) -> Scorer:
        clean = self.samples.take(indices).to(self.tracer.device)
        return Scorer(self.tracer, clean, indices, self.settings.seed, self.settings.scoring_draws)

    def _scored(self, scorer: Scorer, found: Found) -> Attacked:
        threat = self.attacker.threat
        adversarial = threat.apply(scorer.clean, found.delta.to(scorer.clean))
        damage, noise = scorer.damage(adversarial, scorer.noisy(threat))
        methods = found.methods * (len(damage) // len(found.methods))
        return Attacked(scorer, adversarial, damage, noise, methods)

    def result(self, progress: Progress = silent) -> AttackResult:
        """Attack every image, and gather the results where the data is."""
        home, parts, methods = self.samples.device, [], []
        if self.settings.universal:
            self.fit_shared(Workers(), progress)
        for batch in self.attack(range(len(self.samples)), silent if self.shared else progress):
            change = batch.adversarial - batch.scorer.clean
            kept = (batch.adversarial, change, batch.damage, batch.noise_damage)
            parts.append([tensor.to(home) for tensor in kept])
            methods += batch.methods
        adversarial, perturbation, damage, noise = map(torch.cat, zip(*parts, strict=True))
        if self.shared:
            unbounded = Threat(self.settings.norm, self.attacker.threat.eps, bounded=False)
            delta = self.shared.delta.to(home)
            perturbation = unbounded.apply(torch.zeros_like(delta), delta)
        held_out = torch.ones_like(damage, dtype=torch.bool)
        held_out[self.fitted] = False
        blockers = self.attacker.diagnosis.blockers
        return AttackResult(
            adversarial, perturbation, damage, noise, held_out, tuple(methods), blockers
        )


def _scores(batches: Iterator[Attacked]) -> tuple[Tensor, Tensor]:
    damage, noise = zip(*((b.damage.cpu(), b.noise_damage.cpu()) for b in batches), strict=True)
    return torch.cat(damage), torch.cat(noise)

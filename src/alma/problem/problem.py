"""Problem = Model + Goal + Threat. Every figure that alma reports is scored here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from alma.data.examples import Examples
from alma.model import Tracer, Wanted
from alma.problem.goals.damage import Damage
from alma.problem.goals.goal import Clean, Goal
from alma.problem.scores import Scores
from alma.problem.threats.threat import Threat
from alma.problem.threats.through import passage
from alma.rows import derive_seed, normal_rows, row_norm

WON = 2.0
_MARGIN = 5e-5
"""How far past its threshold a score must be, so that no batch's rounding brings it back."""
SURE_DRAWS = 16
_DEVIATIONS = 5
"""How many standard deviations past its threshold a sampling model's mean score must be. It is
large because an error has a long tail, which 16 draws may understate."""


@dataclass(frozen=True)
class Problem:
    tracer: Tracer
    goal: Goal
    threat: Threat

    def __post_init__(self) -> None:
        object.__setattr__(self, "tracer", self.tracer.behind(passage(self.threat.through)))

    @property
    def stops(self) -> bool:
        """Whether an input that has crossed the threshold is finished."""
        return self.goal.stops_at_threshold or self.threat.smallest

    def gain(self, score: Tensor, clean_score: Tensor) -> Tensor:
        """Return how far the attacker got.

        Where the problem `stops`, that is the share of the way to the threshold, and `WON` past it.
        """
        goal = self.goal
        if not self.stops or goal.threshold is None:
            return goal.gain(score, clean_score)
        past = torch.full_like(score, goal.threshold + goal.sign * _MARGIN * abs(goal.threshold))
        share = goal.gain(score, clean_score) / goal.gain(past, clean_score).clamp(min=1e-30)
        return torch.where(goal.met(clean_score), WON, share.clamp(max=1) + goal.met(score))

    def clean(
        self, inputs: Tensor, indices: Sequence[int], seeds: Sequence[int], wanted: Wanted
    ) -> Clean:
        return self.goal.clean(self.tracer, inputs, indices, seeds, wanted)

    def reading(self, wanted: Wanted, clean: Clean) -> Wanted:
        """Return `wanted`, with the goal's readings."""
        return replace(wanted, read=partial(self.goal.read, clean=clean))

    @torch.no_grad()
    def surely_won(
        self, inputs: Tensor, indices: Sequence[int], attacked: Tensor, seed: int
    ) -> Tensor:
        """Tell which inputs a sampling model puts past the threshold on all but rare draws."""
        goal, found = self.goal, []
        for draw in range(SURE_DRAWS):
            seeds = [derive_seed(seed, "sure", index, draw) for index in indices]
            clean = self.clean(inputs, indices, seeds, goal.wanted)
            hit = clean.tracer.trace(attacked, self.reading(goal.wanted, clean), seeds)
            found.append(goal.score(hit, clean))
        scores = torch.stack(found)
        unlucky = scores.mean(0) - goal.sign * _DEVIATIONS * scores.std(0)
        return goal.met(unlucky) & goal.met(scores).all(0)

    @torch.no_grad()
    def measure(
        self,
        inputs: Tensor,
        indices: Sequence[int],
        attacked: Tensor,
        seed: int,
        draws: int,
        detailed: bool = False,
    ) -> tuple[Examples, Scores]:
        """Score in full precision on the untouched model, over `draws` that no search saw."""
        noise = normal_rows(inputs.shape[1:], indices, seed, "noise")
        region = self.threat.around(inputs, indices)
        noisy = self.threat.apply(inputs, indices, region.at_full_budget(noise))
        goal, wanted = self.goal, replace(self.goal.wanted, output=True, served=True)
        drawn = []
        for draw in reversed(range(draws if self.tracer.random else 1)):  # the first is shown
            seeds = [derive_seed(seed, "score", i, draw) for i in indices if self.tracer.random]
            clean = self.clean(inputs, indices, seeds, wanted)
            reading = self.reading(wanted, clean)
            hit = clean.tracer.trace(attacked, reading, seeds)
            control = clean.tracer.trace(noisy, reading, seeds)
            figures = [goal.score(trace, clean) for trace in (hit, clean, control)]
            drawn.append(figures + [Damage().score(trace, clean) for trace in (hit, control)])
        each = [torch.stack(values) for values in zip(*drawn, strict=True)]
        score, clean_score, noise_score, damage, noise_damage = (part.mean(0) for part in each)
        length = row_norm(attacked - inputs)
        original = self.tracer.model.reconstructed(inputs)
        scores = Scores(
            index=torch.tensor(indices, device=inputs.device),
            score=score,
            clean_score=clean_score,
            noise_score=noise_score,
            damage=damage,
            noise_damage=noise_damage,
            amplification=torch.where(length > 0, damage / length, 0),
            input_error=row_norm(self.tracer.model.reconstructed(attacked) - hit.output),
            error_to_original=row_norm(original - hit.output),
            clean_error=row_norm(original - clean.output),
        )
        won = goal.succeeded(score, clean_score)
        if won is not None and self.tracer.random:
            scores = replace(scores, win_rate=goal.met(each[0]).float().mean(0))
        if won is not None and self.threat.smallest:
            scores = replace(scores, radius=region.size_of(attacked - inputs).where(won, torch.inf))
        details = goal.details(hit, clean) if detailed else {}
        return Examples(inputs, attacked, clean.output, hit.output, details), scores

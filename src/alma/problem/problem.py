"""Problem = Model + Goal + Threat. Every figure that alma reports is scored here."""

from collections.abc import Callable, Sequence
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
        return self.goal.stops_at_threshold or self.goal.enough is not None or self.threat.smallest

    def gain(self, score: Tensor, clean_score: Tensor) -> Tensor:
        """Return how far the attacker got.

        Where the problem `stops`, that is the share of the way to the threshold, and `WON` past it.
        """
        goal = self.goal
        if not self.stops or goal.threshold is None:
            return goal.gain(score, clean_score)
        enough = goal.enough or goal.threshold + goal.sign * _MARGIN * abs(goal.threshold)
        past = torch.full_like(score, enough)
        share = goal.gain(score, clean_score) / goal.gain(past, clean_score).clamp(min=1e-30)
        return torch.where(goal.met(clean_score), WON, share.clamp(max=1) + goal.met(score))

    def merit(self, scores: Scores) -> Tensor:
        """Return what decides which of two attacks on the same inputs did more."""
        return self.gain(scores.score, scores.clean_score)

    def clean(
        self, inputs: Tensor, indices: Sequence[int], seeds: Sequence[int], wanted: Wanted
    ) -> Clean:
        return self.goal.clean(self.tracer, inputs, indices, seeds, wanted)

    def reading(self, wanted: Wanted, clean: Clean) -> Wanted:
        """Return `wanted`, with the goal's readings."""
        return replace(wanted, read=partial(self.goal.read, clean=clean))

    def scorer(
        self, inputs: Tensor, indices: Sequence[int], draw: object
    ) -> Callable[[Tensor], Tensor]:
        """Return the goal's score as a function of the changed inputs, for one draw of noise."""
        seeds = [derive_seed(draw, index) for index in indices if self.tracer.random]
        wanted = replace(self.goal.wanted, served=True)
        clean = self.clean(inputs, indices, seeds, wanted)
        reading = self.reading(wanted, clean)

        @torch.no_grad()
        def score(attacked: Tensor) -> Tensor:
            return self.goal.score(clean.tracer.trace(attacked, reading, seeds), clean)

        return score

    def surely_won(
        self, inputs: Tensor, indices: Sequence[int], attacked: Tensor, seed: int
    ) -> Tensor:
        """Tell which inputs a sampling model puts past the threshold on all but rare draws."""
        goal, draws = self.goal, ((seed, "sure", draw) for draw in range(SURE_DRAWS))
        scores = torch.stack([self.scorer(inputs, indices, draw)(attacked) for draw in draws])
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
        noisy = self.with_noise(inputs, indices, seed)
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
        original = self.tracer.model.reconstructed(inputs)
        scores = Scores(
            index=torch.tensor(indices, device=inputs.device),
            score=score,
            clean_score=clean_score,
            noise_score=noise_score,
            damage=damage,
            noise_damage=noise_damage,
            amplification=torch.zeros_like(damage),
            input_error=row_norm(self.tracer.model.reconstructed(attacked) - hit.output),
            error_to_original=row_norm(original - hit.output),
            clean_error=row_norm(original - clean.output),
            answer=goal.answers(hit),
            clean_answer=goal.answers(clean),
        )
        details = goal.details(hit, clean) if detailed else {}
        examples = Examples(inputs, attacked, clean.output, hit.output, details)
        return examples, self.completed(scores, inputs, indices, attacked, each[0])

    def with_noise(self, inputs: Tensor, indices: Sequence[int], seed: int) -> Tensor:
        """Return the inputs with a random change at the full budget."""
        noise = normal_rows(inputs.shape[1:], indices, seed, "noise")
        change = self.threat.around(inputs, indices).at_full_budget(noise)
        return self.threat.apply(inputs, indices, change)

    def completed(
        self,
        scores: Scores,
        inputs: Tensor,
        indices: Sequence[int],
        attacked: Tensor,
        drawn: Tensor,
    ) -> Scores:
        """Add the figures that follow from the change, and from the score in each draw."""
        length = row_norm(attacked - inputs)
        scores = replace(scores, amplification=torch.where(length > 0, scores.damage / length, 0))
        won = self.goal.succeeded(scores.score, scores.clean_score)
        if won is not None and self.tracer.random:
            scores = replace(scores, win_rate=self.goal.met(drawn).float().mean(0))
        if won is not None and self.threat.smallest:
            size = self.threat.around(inputs, indices).size_of(attacked - inputs)
            scores = replace(scores, radius=size.where(won, torch.inf))
        return scores

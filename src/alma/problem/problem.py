"""Problem = Model + Goal + Threat. Every figure that alma reports is scored here."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from alma.model import Tracer, Wanted
from alma.problem.goals.damage import Damage
from alma.problem.goals.goal import Clean, Goal
from alma.problem.threats.threat import Threat
from alma.problem.threats.through import passage
from alma.rows import derive_seed, normal_rows, spread
from alma.search.record import Record

WON = 2.0
_MARGIN = 5e-5
"""How far past its threshold a score must be, so that no batch's rounding brings it back."""
SURE_DRAWS = 16
_DEVIATIONS = 5
"""The same for a sampling model. An error has a long tail, and 16 draws may understate it."""


@dataclass(frozen=True)
class Outcome:
    """One attacked batch."""

    indices: Sequence[int]
    tensors: dict[str, Tensor]
    """The `original` and `attacked` inputs, and the `original_output` and `attacked_output`.

    A detailed outcome also has the goal's `details`.
    """
    scores: dict[str, Tensor]
    """`score` and `damage`, also with `clean_` and `noise_` in front, and maybe `radius`."""
    methods: Sequence[str] = ()
    record: Record = field(default_factory=Record)

    def with_methods(self, methods: Sequence[str]) -> "Outcome":
        return replace(self, methods=methods)

    def replaced(self, rows: Tensor, other: "Outcome", method: str) -> "Outcome":
        """Take the marked `rows` from `other`, which `method` found."""

        def mixed(own: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, Tensor]:
            return {k: torch.where(spread(rows, v), others[k], v) for k, v in own.items()}

        pairs = zip(self.methods, rows.tolist(), strict=True)
        methods = [method if taken else name for name, taken in pairs]
        tensors, scores = mixed(self.tensors, other.tensors), mixed(self.scores, other.scores)
        return replace(self, tensors=tensors, scores=scores, methods=methods)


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
    ) -> Outcome:
        """Score in full precision on the untouched model, over `draws` that no search saw."""
        noise = normal_rows(inputs.shape[1:], indices, seed, "noise")
        region = self.threat.around(inputs, indices)
        noisy = self.threat.apply(inputs, indices, region.at_full_budget(noise))
        wanted = replace(self.goal.wanted, output=True)
        found: dict[str, list[Tensor]] = {}
        for draw in reversed(range(draws if self.tracer.random else 1)):  # the first is shown
            seeds = [
                derive_seed(seed, "score", index, draw) for index in indices if self.tracer.random
            ]
            clean = self.clean(inputs, indices, seeds, wanted)
            reading = self.reading(wanted, clean)
            hit, control = (clean.tracer.trace(x, reading, seeds) for x in (attacked, noisy))
            for prefix, trace in (("", hit), ("clean_", clean), ("noise_", control)):
                for name, goal in (("score", self.goal), ("damage", Damage())):
                    found.setdefault(prefix + name, []).append(goal.score(trace, clean))
        tensors = {"original": inputs, "attacked": attacked}
        tensors |= {"original_output": clean.output, "attacked_output": hit.output}
        tensors |= self.goal.details(hit, clean) if detailed else {}
        scores = {name: torch.stack(values).mean(0) for name, values in found.items()}
        if self.tracer.random and self.goal.threshold is not None:
            scores["win_rate"] = self.goal.met(torch.stack(found["score"])).float().mean(0)
        if self.threat.smallest:
            won = self.goal.succeeded(scores["score"], scores["clean_score"])
            assert won is not None
            scores["radius"] = region.size_of(attacked - inputs).where(won, torch.inf)
        return Outcome(indices, tensors, scores)

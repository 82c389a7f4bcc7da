"""Problem = Model + Goal + Threat. Every figure that alma reports is scored here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from alma.goals import Damage, Goal
from alma.goals.goal import Clean
from alma.model import Tracer, Wanted
from alma.rows import derive_seed, generator_for
from alma.threats import Threat


@dataclass(frozen=True)
class Outcome:
    """One attacked batch."""

    indices: Sequence[int]
    tensors: dict[str, Tensor]
    """The `original` and `attacked` inputs, and the `original_output` and `attacked_output`."""
    scores: dict[str, Tensor]
    """`score` and `damage`, and the same with `clean_` and with `noise_` in front."""
    methods: Sequence[str] = ()


@dataclass(frozen=True)
class Problem:
    tracer: Tracer
    goal: Goal
    threat: Threat

    @torch.no_grad()
    def clean(
        self, inputs: Tensor, indices: Sequence[int], seeds: Sequence[int], wanted: Wanted
    ) -> Clean:
        trace = self.tracer.trace(inputs, wanted, seeds)
        clean = Clean(
            **vars(trace), tracer=self.tracer, goal=self.goal, indices=indices, seeds=seeds
        )
        with self.tracer.noise(seeds):
            return replace(clean, readings=self.goal.read(clean, clean))

    def reading(self, wanted: Wanted, clean: Clean) -> Wanted:
        """Return `wanted`, with the goal's readings."""
        return replace(wanted, read=partial(self.goal.read, clean=clean))

    @torch.no_grad()
    def measure(
        self, inputs: Tensor, indices: Sequence[int], attacked: Tensor, seed: int, draws: int
    ) -> Outcome:
        """Score in full precision on the untouched model, over `draws` that no search saw."""
        noise = [
            torch.randn(inputs.shape[1:], generator=generator_for(seed, "noise", i))
            for i in indices
        ]
        spent = self.threat.around(inputs, indices).at_full_budget(torch.stack(noise))
        noisy = self.threat.apply(inputs, indices, spent)
        wanted = replace(self.goal.wanted, output=True)
        found: dict[str, list[Tensor]] = {}
        for draw in reversed(range(draws if self.tracer.random else 1)):  # the first is shown
            seeds = [derive_seed(seed, "score", index, draw) for index in indices]
            clean = self.clean(inputs, indices, seeds, wanted)
            reading = self.reading(wanted, clean)
            hit, control = (self.tracer.trace(x, reading, seeds) for x in (attacked, noisy))
            for prefix, trace in (("", hit), ("clean_", clean), ("noise_", control)):
                for name, goal in (("score", self.goal), ("damage", Damage())):
                    found.setdefault(prefix + name, []).append(goal.score(trace, clean))
        tensors = {"original": inputs, "attacked": attacked}
        tensors |= {"original_output": clean.output, "attacked_output": hit.output}
        return Outcome(indices, tensors, {k: torch.stack(v).mean(0) for k, v in found.items()})

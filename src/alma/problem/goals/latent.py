"""The goal of moving the latent, which is what a diffusion model or a search index reads."""

import torch
from torch import Tensor

from alma.data import Samples
from alma.model import Trace, Tracer, Wanted
from alma.problem.goals.goal import Clean, Goal
from alma.problem.goals.words import Phrases
from alma.rows import row_norm


class Latent(Goal):
    """‖φ(x′) − φ(x)‖₂. The search runs the encoder alone."""

    name, quantity = "latent", "latent distance"
    rewards_distortion = True
    wanted = Wanted(output=False, latents=True)
    phrases = Phrases(
        verdict="{change} moves the latent by {attacked}.",
        meaning="That is an L2 distance, in the latent’s own units.",
        harm="mean latent distance",
    )

    def fitted(self, tracer: Tracer, samples: Samples) -> Goal:
        self.tried(tracer, samples)  # which refuses a model with no latent to read
        return self

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        pairs = zip(attacked.latents, clean.latents, strict=True)
        moves = [(now - before).reshape(len(now), -1) for now, before in pairs]
        return row_norm(torch.cat(moves, 1).to(clean.input))

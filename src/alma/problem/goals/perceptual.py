"""The goal of changing how the output looks, as the features of a vision model tell it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from alma.model import Trace
from alma.problem.goals.goal import Clean
from alma.problem.goals.second_model_goal import SecondModelGoal
from alma.problem.goals.words import Phrases
from alma.rows import row_norm

DEFAULT_FEATURES = "microsoft/resnet-50"


class Perceptual(SecondModelGoal):
    """Raise the distance between the features of Y(x′) and of Y(x).

    Each position's features are scaled to length 1, and their squared distance is averaged over
    the positions and the layers. That is LPIPS (Zhang et al., 2018) without its fitted weights.

    Args:
        features: A module that returns one or more maps of features for pictures in [0, 1], a
            `file.py:factory`, or the name of a vision model on Hugging Face.
    """

    name, quantity = "perceptual", "perceptual distance"
    rewards_distortion = True
    reads_features = True
    phrases = Phrases(
        verdict="{change} moves the output by a perceptual distance of {attacked}.",
        meaning="That is between the features of a vision model, and is not on LPIPS’s scale.",
        harm="mean perceptual distance",
    )

    def __init__(self, features: Any = None, threshold: float | None = None) -> None:
        super().__init__(DEFAULT_FEATURES if features is None else features, threshold)

    def readings_of(self, returned: list[Tensor]) -> tuple[Tensor, ...]:
        readings = []
        for features in returned:
            # A transformer's tokens have their channels last.
            positions = features if features.ndim == 3 else features.movedim(1, -1)
            count = len(returned) * positions[0, ..., 0].numel()
            readings.append(normalize(positions, dim=-1, eps=1e-6).flatten(1) / count**0.5)
        return (torch.cat(readings, 1),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return self.loss(attacked, clean).square()

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        return row_norm(attacked.readings[0] - clean.readings[0])

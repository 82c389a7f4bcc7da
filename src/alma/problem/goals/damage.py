"""The default goal."""

from torch import Tensor

from alma.model import Trace
from alma.problem.goals.goal import Clean, Goal
from alma.problem.goals.words import Phrases
from alma.rows import row_norm


class Damage(Goal):
    """‖Y(x′) − Y(x)‖₂: how far the reconstruction moves (Eq. 2 of the ALMA paper)."""

    name = quantity = "damage"
    rewards_distortion = True
    is_damage = True
    phrases = Phrases(
        meaning="Damage is how far the output moves, in L2 distance.",
        harm="mean damage",
        despite_defence="a fresh attack at {eps} does {less_or_more} damage",
    )

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return row_norm(attacked.output - clean.output)

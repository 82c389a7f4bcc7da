"""The default goal."""

from torch import Tensor

from alma.model import Trace
from alma.problem.goals.goal import Clean, Goal
from alma.rows import row_norm


class Damage(Goal):
    """‖Y(x′) − Y(x)‖₂: how far the reconstruction moves (Eq. 2 of the ALMA paper)."""

    name = quantity = "damage"
    rewards_distortion = True

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return row_norm(attacked.output - clean.output)

"""Everything that a user can say about a search, checked once."""

from dataclasses import dataclass

from alma.errors import choose, require_positive
from alma.model.layer_spectra import ESTIMATORS
from alma.search.distances import DISTANCES
from alma.search.layer_weights import WEIGHTINGS, check_cap
from alma.search.objectives import OBJECTIVES
from alma.search.optimizers import OPTIMIZERS
from alma.threats.threat import NORMS

EFFORTS = {"quick": 40, "standard": 400, "thorough": 1600}
"""The steps per image that each effort allows."""
PRECISIONS = ("auto", "float32")


@dataclass(frozen=True)
class Settings:
    """See `alma.attack` for each field's meaning."""

    norm: str = "linf"
    objective: str = "auto"
    distance: str = "l2"
    universal: bool = False
    effort: str = "standard"
    steps: int | None = None
    optimizer: str = "sign"
    repairs: bool = True
    encoder_only: bool = False
    weighting: str = "kappa"
    estimator: str = "weight"
    kappa_cap: float | None = None
    precision: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        choose("norm", self.norm, NORMS)
        choose("objective", self.objective, ("auto", *OBJECTIVES))
        choose("distance", self.distance, DISTANCES)
        choose("effort", self.effort, EFFORTS)
        choose("optimizer", self.optimizer, OPTIMIZERS)
        choose("weighting", self.weighting, WEIGHTINGS)
        choose("estimator", self.estimator, ESTIMATORS)
        choose("precision", self.precision, PRECISIONS)
        require_positive("steps", self.steps)
        check_cap(self.kappa_cap)

    @property
    def budget(self) -> int:
        return self.steps or EFFORTS[self.effort]

    @property
    def scoring_draws(self) -> int:
        """A short search of a random model should not be outweighed by its scoring."""
        return min(max(self.budget // 5, 2), 16)

    @property
    def is_default_method(self) -> bool:
        chosen = (self.objective, self.distance, self.optimizer, self.repairs, self.encoder_only)
        return chosen == ("auto", "l2", "sign", True, False)

"""Everything that a user can say about a search: each option's default, help and check."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from alma.durations import parse_time
from alma.errors import choose, require_positive
from alma.paper.conditioning.layer_spectra import ESTIMATORS
from alma.paper.objectives.distances import DISTANCES
from alma.paper.objectives.layer_objectives import OBJECTIVES, WEIGHTINGS, check_cap
from alma.search.steppers import OPTIMIZERS

EFFORTS = {"quick": 40, "standard": 400, "thorough": 1600}
"""The steps per input that each effort allows."""
_QUERIES_FOR_A_STEP = 12.5
"""Which gives the efforts 500, 5,000 and 20,000 queries."""


@dataclass(frozen=True)
class Settings:
    objective: Annotated[str, "auto, or the paper's latent, output, lma or alma."] = "auto"
    distance: Annotated[str, "l2, wasserstein, skl or cosine."] = "l2"
    universal: Annotated[bool, "Fit one change to half the inputs, and score the rest."] = False
    effort: Annotated[str, "quick, standard or thorough: 40, 400 or 1,600 steps."] = "standard"
    steps: Annotated[int | None, "The whole budget of steps per input, in place of effort."] = None
    time: Annotated[Any, "The time for the whole run, such as 10m, in place of effort."] = None
    queries: Annotated[int | None, "Search with no gradient, in so many queries per input."] = None
    optimizer: Annotated[str, "sign, adam, momentum or lbfgs."] = "sign"
    repairs: Annotated[bool, "Put surrogate derivatives where the gradient dies."] = True
    encoder_only: Annotated[bool, "Search through the encoder alone."] = False
    weighting: Annotated[str, "ALMA's layer weights: kappa (Eq. 12), uniform or random."] = "kappa"
    estimator: Annotated[str, "Measure κ from each layer's weight or jacobian."] = "weight"
    kappa_cap: Annotated[float | None, "The largest κ that Eq. 12 counts, such as 100."] = None
    precision: Annotated[str, "auto lets long searches use bfloat16; float32 does not."] = "auto"
    seed: Annotated[int, "Decides every random choice."] = 0
    batch_size: Annotated[int | None, "Inputs at a time."] = field(default=None, compare=False)

    def __post_init__(self) -> None:
        choose("objective", self.objective, ("auto", *OBJECTIVES))
        choose("distance", self.distance, DISTANCES)
        choose("effort", self.effort, EFFORTS)
        choose("optimizer", self.optimizer, OPTIMIZERS)
        choose("weighting", self.weighting, WEIGHTINGS)
        choose("estimator", self.estimator, ESTIMATORS)
        choose("precision", self.precision, ("auto", "float32"))
        require_positive("steps", self.steps)
        require_positive("queries", self.queries)
        require_positive("batch_size", self.batch_size)
        check_cap(self.kappa_cap)
        if self.time is not None:
            object.__setattr__(self, "time", parse_time(self.time))

    @property
    def budget(self) -> int:
        return self.steps or EFFORTS[self.effort]

    @property
    def query_budget(self) -> int:
        """For each input, where the model is searched by queries."""
        return self.queries or round(_QUERIES_FOR_A_STEP * self.budget)

    @property
    def judging_draws(self) -> int:
        """How many fixed draws of a sampling model decide between two points."""
        return min(max(self.budget // 50, 1), 4)

    @property
    def scoring_draws(self) -> int:
        """How many noise draws a sampling model's score is averaged over. A short search gets
        fewer, so that scoring does not cost more than searching."""
        return min(max(self.budget // 5, 2), 16)

    @property
    def is_default_method(self) -> bool:
        chosen = (self.objective, self.distance, self.optimizer, self.repairs, self.encoder_only)
        return chosen == ("auto", "l2", "sign", True, False)

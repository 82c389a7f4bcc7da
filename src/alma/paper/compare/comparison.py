"""What `alma compare` finds."""

from dataclasses import dataclass

from alma.auditing.intervals import Ratio
from alma.auditing.summary import Origin
from alma.paper.conditioning.measured import Conditioning

AUTHORS_OUTPUT = "authors-output"
"""The output attack of the authors' code, which compares Y(x′) with x′. `output` is their Eq. 2."""


@dataclass(frozen=True)
class Cell:
    """One method at one budget."""

    mode: str
    """Either per-image or universal."""
    eps: float
    objective: str
    distance: str
    weighting: str
    images: int
    mean_damage: float
    std_damage: float
    mean_noise_damage: float
    seconds: float
    file: str
    mean_score: float
    std_score: float
    mean_noise_score: float
    mean_gain: float
    """What methods are ranked by: the mean change of the score in the attacker's favour, or for a
    goal that stops at its threshold, the share of the inputs that crossed it."""
    succeeded: int | None = None

    @property
    def label(self) -> str:
        weights = "" if self.weighting == "kappa" else f", {self.weighting} weights"
        return (
            "default"
            if self.objective == "auto"
            else f"{self.objective} ({self.distance}{weights})"
        )


@dataclass(frozen=True)
class Gain:
    """The best ALMA configuration over the best latent or output one."""

    alma: Cell
    baseline: Cell
    ratio: Ratio


@dataclass(frozen=True)
class Comparison:
    format: int
    protocol: str
    results: tuple[Cell, ...]
    gains: tuple[Gain, ...]
    pictures: bool
    conditioning: Conditioning
    origin: Origin
    gains_as_published: tuple[Gain, ...] = ()
    """Under the paper's protocol: the gains over the authors' own baselines, without Eq. 2."""

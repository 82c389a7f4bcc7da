"""Everything that a user can say about a defence, checked once."""

from dataclasses import dataclass
from typing import Annotated

from alma.errors import AlmaError, choose, require_positive

METHODS = ("fresh", "paper", "hmc")


@dataclass(frozen=True)
class Plan:
    PREFIX = "defence's "  # tells these from a search's options in a run's identity

    eps: float
    norm: str = "linf"
    method: Annotated[str, "fresh; paper, against fixed perturbations; or hmc."] = "fresh"
    places: tuple[str, ...] | None = None
    max_psnr_drop: Annotated[float, "The clean quality to give up, in dB."] = 0.5
    steps: Annotated[int, "Training steps."] = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        choose("method", self.method, METHODS)
        require_positive("steps", self.steps)
        if not self.eps > 0:
            raise AlmaError(f"eps is {self.eps}. Give the budget to defend against, such as 8/255.")
        if not 0 <= self.max_psnr_drop < 100:
            raise AlmaError(f"The PSNR drop is {self.max_psnr_drop}. Give decibels, such as 0.5.")

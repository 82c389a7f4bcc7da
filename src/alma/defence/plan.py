"""Everything that a user can say about a defence, checked once."""

from dataclasses import dataclass

from alma.errors import AlmaError, choose, require_positive
from alma.threats.threat import NORMS

METHODS = ("fresh", "paper", "hmc")


@dataclass(frozen=True)
class Plan:
    """See `alma.defend` for each field's meaning."""

    eps: float
    norm: str = "linf"
    method: str = "fresh"
    places: tuple[str, ...] | None = None
    max_psnr_drop: float = 0.5
    steps: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        choose("norm", self.norm, NORMS)
        choose("method", self.method, METHODS)
        require_positive("steps", self.steps)
        if not self.eps > 0:
            raise AlmaError(f"eps is {self.eps}. Give the budget to defend against, such as 8/255.")
        if not 0 <= self.max_psnr_drop < 100:
            raise AlmaError(f"The PSNR drop is {self.max_psnr_drop}. Give decibels, such as 0.5.")

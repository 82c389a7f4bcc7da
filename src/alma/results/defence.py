"""What a defence did, measured on images that it was not trained on."""

from dataclasses import dataclass

from alma.results.comparison import Ratio
from alma.results.summary import BudgetResult, Origin


@dataclass(frozen=True)
class Row:
    """One mean, without the defence and with it."""

    name: str
    eps: float
    before: float
    after: float
    ratio: Ratio


@dataclass(frozen=True)
class DefenceSummary:
    format: int
    method: str
    fresh: Row
    """The headline: a new default attack on each image, at the trained eps."""
    error_to_original: Row
    """‖Y(x_adv) − x‖₂ under that attack, which a flattened output cannot improve."""
    other_attacks: tuple[Row, ...]
    replayed: tuple[Row, ...]
    results: tuple[BudgetResult, ...]
    """The audit of the defended model."""
    clean_psnr: tuple[float, ...]
    """Without and with the defence, like `clean_ssim`, `parameters` and `seconds`."""
    clean_ssim: tuple[float, ...]
    parameters: tuple[int, ...]
    seconds: tuple[float, ...]
    max_psnr_drop: float
    pictures: bool
    origin: Origin

    @property
    def helps(self) -> bool:
        # 3 % is what a stronger attack may add to any of our figures.
        lower = self.fresh.ratio.high < 1 and self.fresh.ratio.value < 0.97
        return lower and self.error_to_original.after < self.error_to_original.before

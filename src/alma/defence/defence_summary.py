"""What a defence did, measured on images that it was not trained on."""

import math
from dataclasses import dataclass

from alma.auditing.intervals import Ratio
from alma.auditing.summary import BudgetResult, Origin
from alma.data.table.scaled_column import Column

LEAST_QUIET = 0.25
"""The share of a detector's inputs that must be normal, for a defence to be fitted to them."""


@dataclass(frozen=True)
class Row:
    """One mean, without the defence and with it."""

    name: str
    eps: float
    before: float
    after: float
    ratio: Ratio


@dataclass(frozen=True)
class CleanCost:
    """What a defence does to inputs that nobody attacks. None does not apply to this model."""

    strength: float = 1.0
    """The share of the trained defence that was kept, so that every limit holds."""
    limited_by: str | None = None
    """The name of the cost, among the fields below, that broke its limit at full strength."""
    psnr_drop: float | None = None
    rate_rise: float | None = None
    latent_drift: float | None = None
    """‖φ′(x) − φ(x)‖₂ / ‖φ(x)‖₂, over all inputs together."""
    latent_shift: float | None = None
    """How far the mean of their channels moved, over their spread."""
    latent_spread: float | None = None
    """The share by which that spread changed, either way."""
    tokens_changed: float | None = None
    new_alarms: float | None = None
    """The share of a detector's quiet inputs that now raise an alarm."""
    lost_alarms: float | None = None
    """The share by which the number of its alarms fell."""
    false_alarms: float | None = None
    """For incidents, in place of the two above: the share of normal running that is in alarm."""
    false_alarms_before: float | None = None
    lost_incidents: float | None = None
    """The share of the incidents that raised an alarm, and now raise none."""


@dataclass(frozen=True)
class Headline:
    """The harm that a fresh attack does without the defence and with it, and what that costs."""

    method: str
    before: float
    after: float
    floor: float | None
    """The damage to a perfect model, which must follow a plain change of brightness."""
    cost: CleanCost | None
    train: str = "encoder"

    @property
    def removed(self) -> float:
        return 1 - self.after / self.before if self.before > 0 else math.nan

    @property
    def removed_above_floor(self) -> float | None:
        if self.floor is None or not self.before > self.floor:
            return None
        return min((self.before - self.after) / (self.before - self.floor), 1.0)

    @property
    def gained_little(self) -> bool:
        # Written so that NaN is no gain.
        return not (self.removed >= 0.1 or (self.removed_above_floor or 0) >= 0.5)

    @property
    def nearly_undone(self) -> bool:
        return self.cost is not None and self.cost.strength < 0.25


@dataclass(frozen=True)
class DefenceSummary:
    format: int
    method: str
    fresh: Row
    """The harm of a new default attack on each image, at the trained eps."""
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
    floor: float | None = None
    cost: CleanCost | None = None
    train: str = "encoder"
    """What tuning changed."""
    served: Row | None = None
    """Like `fresh`, where the model is served at a larger size than it was trained at."""
    sensors: tuple[Column, ...] = ()
    """The table's columns, where the inputs are incidents."""

    @property
    def headline(self) -> Headline:
        harms = self.fresh.before, self.fresh.after
        return Headline(self.method, *harms, self.floor, self.cost, self.train)

    @property
    def psnr_drop(self) -> float:
        if self.cost is not None and self.cost.psnr_drop is not None:
            return self.cost.psnr_drop
        return self.clean_psnr[0] - self.clean_psnr[1]

    @property
    def costs_too_much(self) -> bool:
        """Whether the PSNR drop is over its limit. A new defence is weakened until it is not, so
        this is true only of one that an earlier release trained."""
        return self.psnr_drop > self.max_psnr_drop + 0.005

    @property
    def helps(self) -> bool:
        # 3 % is what a stronger attack may add to any of our figures.
        lower = self.fresh.ratio.high < 1 and self.fresh.ratio.value < 0.97
        nearer = self.error_to_original.after < self.error_to_original.before
        lower = lower and (self.served is None or self.served.ratio.value < 0.97)
        return lower and (nearer or not self.origin.goal.is_damage)

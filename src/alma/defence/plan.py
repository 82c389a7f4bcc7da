"""Everything that a user can say about a defence, checked once."""

from dataclasses import dataclass
from typing import Annotated, Any

from alma.errors import AlmaError, choose, require_positive

METHODS = ("fresh", "tune", "paper", "hmc")
PARTS = ("encoder", "decoder", "all")
LIMITS = (
    *("norm", "tolerance", "bounds", "increment", "max_changed", "column_axis", "through"),
    *("only", "category", "constraints"),
)
"""The keywords of a threat that a defence can be trained against."""


@dataclass(frozen=True)
class Serving:
    serving_size: Annotated[
        Any, "The size at which the limits must hold. The default is the pictures' own, up to 256."
    ] = None


@dataclass(frozen=True)
class Plan:
    PREFIX = "defence's "  # tells these from a search's options in a run's identity

    eps: float
    norm: str = "linf"
    method: Annotated[str, "fresh, for filters; tune, for the weights; paper; or hmc."] = "fresh"
    train: Annotated[str, "What tune changes: encoder, decoder or all."] = "encoder"
    places: tuple[str, ...] | None = None
    max_psnr_drop: Annotated[float, "The clean quality to give up, in dB."] = 0.5
    max_rate_rise: Annotated[float, "The share by which a codec's clean bit rate may rise."] = 0.01
    max_latent_drift: Annotated[
        float, "How far a tuned encoder may move clean latents, as a share of their length."
    ] = 0.3
    max_latent_change: Annotated[
        float, "How far it may move their mean, or change their spread, as a share of that spread."
    ] = 0.03
    max_changed_alarms: Annotated[
        float, "The share of a detector's quiet inputs, and of its alarms, that may change."
    ] = 0.02
    steps: Annotated[int | None, "Training steps: 1,000, or 2,500 for tune."] = None
    train_batch: Annotated[int | None, "Inputs in each step. The default follows their size."] = (
        None
    )
    learning_rate: Annotated[
        float | None, "Adam's: 0.003 for filters, or for tune 0.01 of each tensor's typical weight."
    ] = None
    seed: int = 0

    def __post_init__(self) -> None:
        choose("method", self.method, METHODS)
        choose("part to train", self.train, PARTS)
        require_positive("steps", self.steps)
        require_positive("train_batch", self.train_batch)
        if self.learning_rate is not None and not 0 < self.learning_rate < 100:
            raise AlmaError(f"learning_rate is {self.learning_rate}. Give a number such as 0.003.")
        object.__setattr__(self, "steps", self.length)
        if not self.eps > 0:
            raise AlmaError(f"eps is {self.eps}. Give the budget to defend against, such as 8/255.")
        if not 0 <= self.max_psnr_drop < 100:
            raise AlmaError(f"The PSNR drop is {self.max_psnr_drop}. Give decibels, such as 0.5.")
        for name in (
            "max_rate_rise",
            "max_latent_drift",
            "max_latent_change",
            "max_changed_alarms",
        ):
            if not 0 < (share := getattr(self, name)) < 100:
                raise AlmaError(f"{name} is {share}. Give a share above 0, such as 0.05.")
        if self.tunes and self.places is not None:
            raise AlmaError("Tuning adds no filters, so it has no places. Choose with --train.")
        if not self.tunes and self.train != "encoder":
            raise AlmaError("Only tuning trains the model's own weights. Add --method tune.")

    @property
    def length(self) -> int:
        """The training steps. Filters converge by 1,000, while tuned weights still improve."""
        return self.steps or (2500 if self.tunes else 1000)

    @property
    def tunes(self) -> bool:
        return self.method == "tune"

"""What an attack and a conditioning profile return."""

from dataclasses import dataclass

from torch import Tensor

_EFFECTS = {
    "cut": "cuts the output off from the input's gradient",
    "zero": "has a gradient of exactly zero",
    "saturated": "is saturated, so its gradient is almost zero",
    "sparse": "keeps only a few values, and hides the gradient of the rest",
    "misleading": "swings so fast that the gradient says little about a change of this size",
    "opaque": "does what alma cannot see, so its gradient is a guess",
    "random": "draws random numbers, so one gradient says little",
    "unknown": "blocks the gradient",
}


@dataclass(frozen=True)
class Blocker:
    """A place where the model's gradient dies."""

    kind: str
    """One of cut, zero, saturated, sparse, misleading, opaque, random and unknown."""
    operation: str
    module: str
    source: str
    repaired: bool

    def __str__(self) -> str:
        if self.kind == "unknown":
            place = f"at or just before {self.module}" if self.module else "after the last layer"
        elif self.module or self.source:
            place = f"in {self.module or 'the model’s forward'}"
        else:
            place = "in the model"
        source = f" ({self.source})" if self.source else ""
        return f"{self.operation} {place}{source} {_EFFECTS[self.kind]}"


@dataclass(frozen=True)
class AttackResult:
    """Every tensor has one row per image, except a universal perturbation, which has one row.

    For pictures at their own size, `adversarial` and `perturbation` are lists of pictures.
    """

    adversarial: Tensor
    perturbation: Tensor
    damage: Tensor
    """‖Y(x_adv) − Y(x)‖₂, measured in full precision on the untouched model."""
    noise_damage: Tensor
    """The same for random noise at the same budget."""
    held_out: Tensor
    """False for the images that a universal perturbation was fitted to."""
    methods: tuple[str, ...]
    """The method that won each image."""
    blockers: tuple[Blocker, ...]
    score: Tensor
    """In the goal's unit, like `clean_score` (with no attack) and `noise_score`."""
    clean_score: Tensor
    noise_score: Tensor
    indices: Tensor
    """Each row's place in the data. Only with `time` may some inputs be left out."""
    succeeded: Tensor | None
    """Whether the attack took the score across the goal's threshold, if it has one."""
    already: Tensor | None = None
    """Whether the clean score was on the attacker's side. Such an input is never a win."""
    radius: Tensor | None = None
    """With `smallest`, the least eps at which the input was seen to succeed, or infinity."""
    win_rate: Tensor | None = None
    """For a model that samples: the share of fresh draws that end past the threshold."""
    names: tuple[str, ...] = ()
    """Each row's file, or its rows in a table."""
    data_notes: tuple[str, ...] = ()
    """What was done to the data on the way in."""

    @property
    def mean_damage(self) -> float:
        """The mean damage, leaving out the images that a universal perturbation was fitted to."""
        return float(self.damage[self.held_out].mean())


@dataclass(frozen=True)
class LayerConditioning:
    name: str
    kind: str
    """The module's class."""
    part: str
    """Either encoder or decoder."""
    sigma_max: float
    sigma_min: float
    kappa: float
    weight: float
    """The layer's weight in the ALMA objective (Eq. 12)."""
    exact: bool
    """False where an iteration did not converge: σ_min is then too high, and κ too low."""


@dataclass(frozen=True)
class Spectrum:
    """The extreme singular values of one linear map."""

    sigma_max: float
    sigma_min: float
    exact: bool = True

    @property
    def kappa(self) -> float:
        return self.sigma_max / self.sigma_min if self.sigma_min != 0 else float("inf")


@dataclass(frozen=True)
class Conditioning:
    estimator: str
    layers: tuple[LayerConditioning, ...]
    encoder: Spectrum | None
    """Of the whole encoder's Jacobian (Eq. 10). None where that could not be computed."""
    decoder: Spectrum | None
    measured: bool = True
    """False where an audit has left the layers' κ out, since it would have cost too much."""

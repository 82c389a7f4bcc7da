"""What a conditioning profile holds."""

from dataclasses import dataclass

from alma.text import number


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


@dataclass(frozen=True, repr=False)
class Conditioning:
    estimator: str
    layers: tuple[LayerConditioning, ...]
    encoder: Spectrum | None
    """Of the whole encoder's Jacobian (Eq. 10). None where that could not be computed."""
    decoder: Spectrum | None
    measured: bool = True
    """False where an audit has left the layers' κ out, since it would have cost too much."""

    def __repr__(self) -> str:
        said = f"{len(self.layers):,} layers"
        if self.measured and self.layers:
            worst = max(self.layers, key=lambda layer: layer.kappa)
            said += f", largest κ {number(worst.kappa)} at {worst.name!r}"
        return f"<Conditioning: {said}>"

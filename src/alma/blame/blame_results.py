"""Where in a model an attack's distortion grows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Blame:
    """One layer's part in an attack. No figure depends on the scale of any unit."""

    name: str
    gain: float
    """How many times the layer multiplies the distortion: `growth`, or `effect` if that is less."""
    kind: str
    """The module's class."""
    place: str
    """`in` the module, or in the functions just `before` or `after` it."""
    position: int
    """In the order in which the layers ran, from 0."""
    distortion: float
    """How far the attack moves the values here. At 1, as far as another input would."""
    growth: float
    """The mean of `full_growth` and the same figure for a quarter of the attack."""
    full_growth: float
    """`distortion`, over that of the values that the layer reads."""
    effect: float | None = None
    """How many times less the output moved without that growth. None if it was not tried."""

    @property
    def label(self) -> str:
        return self.name if self.place == "in" else f"{self.place} {self.name}"

    @property
    def confirmed(self) -> bool:
        """Whether the intervention was tried, and left a gain of at least 1.2."""
        return self.effect is not None and self.gain >= 1.2


@dataclass(frozen=True)
class ColumnUse:
    """What the attacks did with one column. Changes are in the table's own units."""

    name: str
    inputs: int
    """In how many of the examined inputs it changed."""
    mean_change: float
    """The mean size of those changes."""
    largest_change: float
    share: float
    """How much the attacks weaken when this column is reset to its clean value, as a share of that
    figure's sum over all columns."""


@dataclass(frozen=True)
class SwapUse:
    """A swap that the attacks made, from one of a category's columns to another."""

    category: str
    before: str
    after: str
    inputs: int
    """In how many of the examined inputs."""

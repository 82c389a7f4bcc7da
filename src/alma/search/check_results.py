"""What the checks on a verdict find."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One test of our own verdict."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Point:
    eps: float
    damage: float
    noise_damage: float
    score: float
    noise_score: float

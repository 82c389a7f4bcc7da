"""What a run's gate decided, and how the run compares with an earlier one."""

from dataclasses import dataclass

LEAST_EXPLAINED = 0.2
"""A picture model that explains less of its inputs' variance has too little output to damage."""
OVER_THE_LIMIT, UNTRUSTED = 3, 4


@dataclass(frozen=True)
class Change:
    """One figure of a run, beside the baseline's on the same inputs."""

    figure: str
    unit: str
    eps: float | None
    """None for a figure with no attack."""
    before: float
    now: float
    worse: float
    """By what share of `before`. Below 0, this run is better."""
    low: float
    high: float
    """The ends of a paired 95 % interval for `worse`."""


@dataclass(frozen=True)
class Baseline:
    folder: str
    model: str
    changes: tuple[Change, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Ruling:
    """One condition of the gate."""

    code: int
    """The exit code that it asks for: 0 if it holds."""
    detail: str


def exit_code(rulings: tuple[Ruling, ...]) -> int:
    """Return 0 if every ruling holds. `OVER_THE_LIMIT` goes before `UNTRUSTED`, since the harm
    found is a lower bound, and so breaks the limit even if the search was weak."""
    return min((ruling.code for ruling in rulings if ruling.code), default=0)

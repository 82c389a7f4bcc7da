"""How long work tells its caller where it stands."""

from collections.abc import Callable

Progress = Callable[[float], None]
"""Called with the share of the work that is done, from 0 to 1."""


def silent(done: float) -> None:
    """Report nothing."""


def part_of(progress: Progress, start: float, width: float) -> Progress:
    """Return the reporter for a piece of work that covers `start` to `start + width`."""
    return lambda done: progress(start + width * done)

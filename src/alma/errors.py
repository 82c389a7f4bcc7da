"""The one exception that means "your input, not our bug"."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

# The last two are cuDNN's words where no algorithm's workspace fits.
_NO_MEMORY = (
    "can.t allocate mem|(not enough|out of) memory|bad_alloc|ALLOC_FAILED|ALLOCATION_FAILED"
    "|unable to find an engine to execute|Unable to find a valid cuDNN algorithm"
)


class AlmaError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


def choose(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise AlmaError(f"There is no {what} {value!r}. Choose from: {', '.join(choices)}.")


def require_positive(what: str, value: int | None) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise AlmaError(f"{what} is {value!r}. Give a whole number, 1 or more.")


def first_line(error: BaseException) -> str:
    """Describe someone else's exception briefly enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # Accelerators raise OutOfMemoryError; the CPU allocator and some kernels a plain RuntimeError.
    said = re.search(_NO_MEMORY, str(error))
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(said or type(error).__name__ == "OutOfMemoryError")
    )


def raise_if_out_of_memory(error: BaseException) -> None:
    """For every handler that carries on: one that did so after this would weaken an attack."""
    if is_out_of_memory(error):
        raise error


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these errors, unless memory ran out."""
    try:
        yield
    except kinds as error:
        raise_if_out_of_memory(error)

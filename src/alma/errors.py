"""The one exception that means "your input, not our bug"."""

from collections.abc import Collection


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
    # Accelerators raise OutOfMemoryError; PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and (type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error))
    )

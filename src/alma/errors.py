"""The one exception that means "your input, not our bug"."""


class AlmaError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""

"""Lengths of time, as people write and read them."""

import math
import re

from alma.errors import AlmaError

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(h|m|s)(?:ours?|rs?|in(?:utes?|s)?|ec(?:onds?|s)?)?\s*"


def parse_time(given: object) -> float:
    """Read seconds, or text such as 90s, 10m, 2h or 1h30m."""
    text = str(given).strip().lower()
    seconds = math.nan
    if re.fullmatch(r"\d+(\.\d*)?", text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_PART})+", text):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, text))
    if not 0 < seconds < math.inf:
        raise AlmaError(f"time is {given!r}. Give seconds, or a time such as 90s, 10m or 2h.")
    return seconds


def as_option(seconds: float) -> str:
    """Write at least so many seconds, as `parse_time` reads them."""
    unit = "s" if seconds < 120 else "m" if seconds < 3 * 3600 else "h"
    return f"{math.ceil(seconds / _UNITS[unit])}{unit}"


def in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{max(round(seconds), 2)} seconds"
    if seconds < 2 * 3600:
        return f"{round(seconds / 60)} minutes"
    return f"{round(seconds / 3600):,} hours"

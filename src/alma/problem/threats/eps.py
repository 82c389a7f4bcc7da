"""Budgets as people write them: 8/255, 0.03, or a list."""

import re
from collections.abc import Iterable
from typing import Any

from alma.errors import AlmaError

DEFAULT_EPS = 8 / 255
MOST_BUDGETS = 64


def parse_number(value: Any, name: str = "eps") -> float:
    try:
        if not isinstance(value, str):
            return float(value)
        top, slash, bottom = value.partition("/")
        return float(top) / (float(bottom) if slash else 1)
    except (TypeError, ValueError, ZeroDivisionError):
        raise AlmaError(f"{name} is {value!r}. Give a number such as 8/255 or 0.03.") from None


def parse_budgets(values: Any) -> tuple[float, ...]:
    """Return the distinct budgets in the order given."""
    several = (
        isinstance(values, Iterable)
        and getattr(values, "ndim", 1) != 0
        and not isinstance(values, str)
    )
    parts: list[Any] = []
    for value in values if several else [values]:
        if isinstance(value, str) and re.fullmatch(r"\s*0,\d+\s*", value):
            raise AlmaError(f"eps is {value!r}. Write decimals with a point, as in 0.03.")
        parts += _split(value) if isinstance(value, str) else [value]
        if len(parts) > MOST_BUDGETS:
            raise AlmaError(f"There are over {MOST_BUDGETS} values of eps, the limit. Give fewer.")
    if not parts:
        raise AlmaError("There is no eps. Give at least one, such as 8/255.")
    return tuple(dict.fromkeys(map(parse_number, parts)))


def _split(text: str) -> list[str]:
    return re.findall(r"[^\s,;\[\]]+", re.sub(r"\s*/\s*", "/", text))

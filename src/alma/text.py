"""Numbers and users' text, as a terminal, a page or a spreadsheet should show them."""

import math
import re
import unicodedata
from typing import Any


def printable(text: object) -> str:
    """Show control characters as escapes, so that a name cannot command a terminal or hide."""
    if str(text).isprintable():
        return str(text)
    return "".join(
        ascii(c)[1:-1]
        if unicodedata.category(c) in ("Cc", "Cs") or "\u202a" <= c <= "\u202e"
        else c
        for c in str(text)
    )


def number(value: float | None) -> str:
    if value is None:
        return "–"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞"
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e7 or value == 0 else f"{value:#.3g}"


def apart(value: float, limit: float) -> str:
    """Write a figure with enough digits to tell it from its limit."""
    return number(value) if number(value) != number(limit) else f"{value:.7g}"


def percent(share: float) -> str:
    """Write a share, so that a few never read as none, nor nearly all as all."""
    if not math.isfinite(share):
        return number(share)
    digits = 1 if 0 < abs(share) < 0.0995 or 0.995 <= share < 1 else 0
    while 0 < abs(share) < 1 and abs(round(100 * share, digits)) in (0, 100) and digits < 6:
        digits += 1
    return f"{100 * share:,.{digits}f} %"


def listed(names: Any, most: int = 60) -> str:
    shown = [name if name.isprintable() and name else repr(name) for name in list(names)[:most]]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shown) + more if shown else "(none)"


_BLANK = "\\s\v\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
FORMULA = f"^[\t\r]|^[{_BLANK}]*[-=+@]"
HARMLESS = "^ *(-+|[-+] ?[$€£]?[.,]?[0-9][0-9.,'’ \xa0\u202f]*([eE][-+]?[0-9]+)?[%$€£]?) *$"
"""A dash or a number, which a spreadsheet only shows."""


def as_spreadsheet_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula."""
    cell = cell if cell.isprintable() else printable(cell)
    return "'" + cell if re.match(FORMULA, cell) and not re.match(HARMLESS, cell) else cell

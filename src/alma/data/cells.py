"""Numbers, from the text of a table's cells."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = r"^[-+]?(?:[0-9]+{0}?[0-9]*|{0}[0-9]+)(?:[eE][-+]?[0-9]+)?$"
NUMBER = re.compile(_NUMBER.format("[.,]"))
"""A number with either decimal mark."""
_GROUPED = r"^[-+]?[1-9][0-9]{0,2}(?:[.,'’ \u2009\u00a0\u202f][0-9]{3})+(?:[.,][0-9]+)?$"


def is_number(cell: str) -> bool:
    return bool(NUMBER.match(cell.strip().replace("−", "-")))


def decimal_mark(cells: Any, delimiter: str) -> str | None:
    """Return the mark that most of these cells use, or None if none has one."""
    points, commas = (_count(cells, rf"^[-+−\s\d]*[{mark}]\d[-+eE\d\s]*$") for mark in ".,")
    if not points and not commas:
        return None
    # 1,234 may be a thousand. Only semicolons between cells show that the comma is a decimal one.
    if delimiter != ";" and commas == _count(cells, r"^\s*[-+−]?[1-9]\d{0,2},\d{3}\s*$"):
        return "."
    return "," if commas > points else "."


def _count(cells: Any, pattern: str) -> int:
    return pc.match_substring_regex(cells, pattern).true_count


def numbers(cells: Any, mark: str | None) -> np.ndarray:
    """Return the cells as float64, with NaN for each that is no number."""
    if mark != ",":
        try:
            return pc.cast(cells, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass  # some cell needs the slower way
    plain = with_points(cells, mark)
    valid = pc.match_substring_regex(plain, _NUMBER.format(r"\.") + "|^[-+]?inf$")
    if mark == ",":
        valid = pc.and_not(valid, pc.match_substring(cells, "."))
    return pc.cast(pc.if_else(valid, plain, "nan"), pa.float64()).to_numpy()


def with_points(cells: Any, mark: str | None) -> Any:
    """Respell numbers and switches as every program reads them."""
    plain = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")
    for word, digit in (("true", "1"), ("false", "0")):
        plain = pc.if_else(pc.equal(plain, word), digit, plain)
    return pc.replace_substring(plain, ",", ".") if mark == "," else plain


def complaint(cell: str, mark: str | None) -> str:
    """Say why a cell gave no usable number."""
    text = cell.strip()
    if not text:
        return "is empty"
    if re.match(_GROUPED, text):
        return f"holds {text!r}, which may have a thousands separator (write 1234.5 or 1.234)"
    if is_number(text) and ("." if mark == "," else ",") in text:
        usual = "comma" if mark == "," else "point"
        return f"holds {text!r}, but the table's other numbers have a decimal {usual}"
    if is_number(text):
        return f"holds {text[:40]!r}, which is too large for float32"
    return f"holds {text[:40]!r}, which is not a number"


def listed(names: Any, most: int = 60) -> str:
    shown = [name if name.isprintable() and name else repr(name) for name in list(names)[:most]]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shown) + more if shown else "(none)"

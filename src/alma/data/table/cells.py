"""Numbers, from the text of a table's cells."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from alma.errors import AlmaError

MARKS = (".", ",")
BOOLEAN_WORDS = (("false", "true"), ("off", "on"), ("no", "yes"))
"""The words for 0 and for 1."""
_SPACES = "'’ \u2009\u00a0\u202f"
_AMBIGUOUS = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_ACCOUNTING = r"^\((.+)\)$|^([^-]+)-$"
"""A negative number as ledgers write it: (5) or 5-."""
_USUAL_MARK = {",": ".", ";": ","}
"""What goes with each separator. Tabs and bars go with either mark."""


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _between_thousands(mark: str) -> str:
    return f"[{_other(mark)}{_SPACES}]"


def _number(mark: str) -> str:
    """Return the pattern of a number that has this decimal mark."""
    gap = _between_thousands(mark)
    grouped = f"[1-9][0-9]{{0,2}}(?:{gap}[0-9]{{2,3}})*{gap}[0-9]{{3}}"
    digits = f"(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return f"^[-+]?(?:{digits})(?:e[-+]?[0-9]+)?$"


_EITHER = re.compile("|".join(map(_number, MARKS)))


def is_number(cell: str) -> bool:
    return bool(
        _EITHER.match(re.sub(_ACCOUNTING, r"-\1\2", cell.strip().lower().replace("−", "-")))
    )


def are_numbers(cells: Any) -> np.ndarray:
    """Tell which cells hold a number, with either decimal mark."""
    return pc.match_substring_regex(_tidied(cells), _EITHER.pattern).to_numpy(False)


def booleans(cells: Any) -> np.ndarray:
    """Return 0 or 1 for each cell that holds a word of `BOOLEAN_WORDS`, and NaN for the others."""
    words = pa.array([word for pair in BOOLEAN_WORDS for word in pair])
    return pc.index_in(_tidied(cells), words).to_numpy(False).astype(np.float64) % 2


def _tidied(cells: Any) -> Any:
    tidy = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")
    return pc.replace_substring_regex(tidy, _ACCOUNTING, r"-\1\2")


def decimal_mark(what: str, blocks: Iterable[Any], separator: str | None, given: str | None) -> str:
    """Return the mark that these blocks of cells show. `given` settles it where they do not."""
    ambiguous: dict[str, str] = {}
    for cells in blocks:
        marked = _tidied(cells.filter(pc.match_substring_regex(cells, "[.,]")))
        points, commas = (pc.match_substring_regex(marked, _number(m)).true_count for m in MARKS)
        if points != commas:
            return "." if points > commas else ","
        for mark in MARKS:
            found = marked.filter(pc.match_substring_regex(marked, _AMBIGUOUS.replace(".,", mark)))
            if len(found):
                ambiguous.setdefault(mark, found[0].as_py())
    usual = _USUAL_MARK.get(separator or "")
    if not ambiguous or set(ambiguous) == {usual}:
        return next(iter(ambiguous), ".")
    if given:
        return given
    mark = next(mark for mark in ambiguous if mark != usual)
    raise AlmaError(
        f"In {what}, {ambiguous[mark]} is ambiguous: it may be a decimal, or "
        f"{ambiguous[mark].replace(mark, '')} with a thousands separator. Give --decimal '{mark}' "
        f"for the first, or --decimal '{_other(mark)}' for the second."
    )


def numbers(cells: Any, mark: str) -> np.ndarray:
    """Return the cells as float64, with NaN for each that is no number."""
    if mark == ".":
        try:
            return pc.cast(cells, pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass  # some cell needs the slower way
    tidy = _tidied(cells)
    valid = pc.match_substring_regex(tidy, _number(mark) + "|^[-+]?inf$")
    plain = pc.replace_substring_regex(tidy, _between_thousands(mark), "")
    plain = pc.replace_substring(plain, ",", ".")
    return pc.cast(pc.if_else(valid, plain, "nan"), pa.float64()).to_numpy()


def complaint(cell: str, mark: str) -> str:
    """Say why a cell gave no usable number."""
    text = cell.strip()
    if not text:
        return "is empty"
    if not is_number(text):
        return f"holds {text[:40]!r}, which is not a number"
    if np.isnan(numbers(pa.array([text]), mark)[0]):
        usual = "comma" if mark == "," else "point"
        return f"holds {text[:40]!r}, but the table is read with a decimal {usual} (--decimal)"
    return f"holds {text[:40]!r}, which is too large for float32"

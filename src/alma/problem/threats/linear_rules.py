"""Read a linear constraint, such as `a + 2 * b <= 1`. Its text is parsed, and never run."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from alma.errors import AlmaError
from alma.text import listed

_WORD = r"[^\s+\-*/<>=()`]"
_TOKEN = re.compile(
    rf"""\s*(?:
        `(?P<quoted>[^`]+)`
        | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)(?!{_WORD})
        | (?P<relation><=|>=|==)
        | (?P<sign>[+-])
        | (?P<product>[*/])
        | (?P<name>{_WORD}+(?:\ +{_WORD}+)*)
    )""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str


class LinearRule(NamedTuple):
    """least ≤ Σ coefficient × value ≤ most, in the file's units."""

    text: str
    coefficients: dict[int, float]
    """By the column's number."""
    least: float
    most: float


def as_constraints(given: Any) -> tuple[str, ...] | None:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise AlmaError(f'constraints is {given!r}. Give texts, as in ["a + b <= 1"].')
    return tuple(text.strip() for text in texts) or None


def parse_rule(text: str, names: Sequence[str]) -> LinearRule:
    tokens = list(_tokens(text))
    places = [place for place, token in enumerate(tokens) if token.kind == "relation"]
    if len(places) != 1:
        raise _unreadable(text, "needs exactly one of <=, >= and ==")
    middle = places[0]
    sums: dict[int, float] = {}
    bound = 0.0
    for side, part in ((1, tokens[:middle]), (-1, tokens[middle + 1 :])):
        for factor, name in _terms(text, part):
            if name is None:
                bound -= side * factor
            else:
                column = _column(text, name, names)
                sums[column] = sums.get(column, 0.0) + side * factor
    coefficients = {column: value for column, value in sums.items() if value != 0}
    if not coefficients:
        raise _unreadable(text, "depends on no column")
    if not all(map(math.isfinite, (bound, *coefficients.values()))):
        raise _unreadable(text, "has a number that is not finite")
    relation = tokens[middle].text
    least = -math.inf if relation == "<=" else bound
    most = math.inf if relation == ">=" else bound
    return LinearRule(text, coefficients, least, most)


def _tokens(text: str) -> Iterator[Token]:
    place = 0
    while place < len(text):
        found = _TOKEN.match(text, place)
        if found is None or found.lastgroup is None:
            raise _unreadable(text, f"cannot be read from {text[place:].strip()!r} on")
        yield Token(found.lastgroup, found[found.lastgroup])
        place = found.end()


def _terms(text: str, tokens: list[Token]) -> Iterator[tuple[float, str | None]]:
    """Yield each term of a sum: its factor, and its column's name if it has one."""
    factor = 1.0
    name = None
    awaited: str | None = "*"  # the operator that still lacks its right side
    for token in tokens:
        if token.kind == "sign":
            if awaited is None:
                yield factor, name
                factor = 1.0
                name = None
                awaited = "*"
            if token.text == "-":
                factor = -factor
        elif token.kind == "product" and awaited is None:
            awaited = token.text
        elif token.kind == "product" or awaited is None:
            raise _unreadable(text, f"has {token.text!r} in a wrong place")
        elif token.kind == "number":
            factor *= _as_factor(text, float(token.text), awaited)
            awaited = None
        elif name is not None or awaited == "/":
            raise _unreadable(text, f"is not linear in {token.text!r}")
        else:
            name = token.text
            awaited = None
    if awaited is not None:
        raise _unreadable(text, "lacks a column or a number")
    yield factor, name


def _as_factor(text: str, number: float, operator: str) -> float:
    if operator == "*":
        return number
    if number == 0:
        raise _unreadable(text, "divides by 0")
    return 1 / number


def _column(text: str, name: str, names: Sequence[str]) -> int:
    if name in names:
        return names.index(name)
    alike = [place for place, other in enumerate(names) if _key(other) == _key(name)]
    if len(alike) != 1:
        raise AlmaError(
            f"The constraint {text!r} names the column {name!r}, which the model does not read. "
            f"Its columns are {listed(names, 12)}. Put a name with signs in it between backticks."
        )
    return alike[0]


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()


def _unreadable(text: str, fault: str) -> AlmaError:
    return AlmaError(
        f"The constraint {text!r} {fault}. Write it as in 'a + 2 * b <= 1', with <=, >= or ==."
    )

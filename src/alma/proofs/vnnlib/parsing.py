"""Read a property: boxes on the inputs, and linear conditions on the outputs."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alma.errors import AlmaError

MOST_BYTES, MOST_DEPTH, MOST_CASES, MOST_CONDITIONS = 2**24, 64, 4096, 2**21
_VARIABLE = re.compile(r"([XY])_(0|[1-9]\d{0,8})", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)

Term = dict[str, float]
"""A factor for each variable, and for "" the constant."""
Cases = list[list[Term]]
"""Holds if in any one case, every term is at most 0."""


@dataclass
class Case:
    """One way for the property to hold."""

    low: list[float]
    high: list[float]
    conditions: list[Term] = field(default_factory=list)
    """Each is of the outputs, and holds where it is at most 0."""


@dataclass(frozen=True)
class Property:
    inputs: int
    outputs: int
    cases: list[Case]


class _Refused(Exception):
    """Says what the file has that is not read."""


def read_property(path: Path) -> Property:
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise AlmaError(f"{path} is no file of up to 16 MiB. Give a property in VNN-LIB.")
    try:
        return parse(path.read_text("utf-8-sig", errors="replace"))
    except _Refused as refused:
        raise AlmaError(
            f"{path} is not read, because it has {refused}. alma reads a box on the inputs, and "
            "linear conditions on the outputs with <= and >=, joined by and and or."
        ) from None


def parse(text: str) -> Property:
    declared, asserted = set[str](), list[Cases]()
    for command in _expressions(text):
        match command:
            case ["declare-const", str(name), "Real"] if _VARIABLE.fullmatch(name):
                declared.add(name)
            case ["assert", formula]:
                asserted.append(_cases(formula, declared))
            case _:
                raise _Refused(f"the command {_shown(command)}")
    inputs, outputs = (sum(name[0] == kind for name in declared) for kind in "XY")
    for kind, count in (("X", inputs), ("Y", outputs)):
        if absent := [n for n in range(max(count, 1)) if f"{kind}_{n}" not in declared]:
            raise _Refused(f"no declaration of {kind}_{absent[0]}")
    cases = _all_of(asserted)
    if len(cases) * inputs > MOST_CONDITIONS:
        raise _Refused(f"over {MOST_CONDITIONS:,} conditions, once its ors are written out")
    return Property(inputs, outputs, [_as_case(terms, inputs) for terms in cases])


def _expressions(text: str) -> list[Any]:
    stack: list[list[Any]] = [[]]
    for token in re.findall(r";[^\r\n]*|[()]|[^\s();]+", text):
        if token == "(" and len(stack) > MOST_DEPTH:
            raise _Refused(f"over {MOST_DEPTH} brackets inside one another")
        if token == "(":
            stack.append([])
        elif token == ")" and len(stack) == 1:
            raise _Refused("a closing bracket too many")
        elif token == ")":
            whole = stack.pop()
            stack[-1].append(whole)
        elif token[0] != ";":
            stack[-1].append(token)
    if len(stack) > 1:
        raise _Refused("a bracket that is not closed, as if it were cut off")
    return stack[0]


def _cases(formula: Any, declared: set[str]) -> Cases:
    match formula:
        case ["and", *parts]:
            return _all_of([_cases(part, declared) for part in parts])
        case ["or", *parts]:
            cases, conditions = Cases(), 0
            for part in parts:
                cases += (more := _cases(part, declared))
                _require_few(len(cases), conditions := conditions + sum(map(len, more)))
            return cases
        case ["<=" | ">=" as relation, left, right]:
            sides = [_term(side, declared) for side in (left, right)]
            smaller, larger = sides if relation == "<=" else sides[::-1]
            return [[_sum([smaller, _times(larger, -1)])]]
    raise _Refused(f"the condition {_shown(formula)}")


def _all_of(parts: list[Cases]) -> Cases:
    cases: Cases = [[term for part in parts if len(part) == 1 for term in part[0]]]
    for part in (part for part in parts if len(part) != 1):
        conditions = len(part) * sum(map(len, cases)) + len(cases) * sum(map(len, part))
        _require_few(len(cases) * len(part), conditions)
        cases = [case + more for case in cases for more in part]
    return cases


def _require_few(cases: int, conditions: int) -> None:
    if cases > MOST_CASES or conditions > MOST_CONDITIONS:
        raise _Refused(
            f"over {MOST_CASES:,} cases or {MOST_CONDITIONS:,} conditions, once its ors are "
            "written out"
        )


def _term(given: Any, declared: set[str]) -> Term:
    match given:
        case str() if given in declared:
            return {given: 1.0}
        case str() if _NUMBER.fullmatch(given):
            return _times({"": 1.0}, float(given))
        case ["-", only]:
            return _times(_term(only, declared), -1)
        case ["+" | "-" as operator, first, *others]:
            rest = (_times(_term(each, declared), -1 if operator == "-" else 1) for each in others)
            return _sum([_term(first, declared), *rest])
        case ["*", _, *_]:
            factors = [_term(each, declared) for each in given[1:]]
            constants = [factor.get("", 0.0) for factor in factors if factor.keys() <= {""}]
            varying = [factor for factor in factors if factor.keys() - {""}] or [{"": 1.0}]
            if len(varying) == 1:
                return _times(varying[0], math.prod(constants))
    raise _Refused(f"the term {_shown(given)}")


def _times(term: Term, factor: float) -> Term:
    return _sum([{name: factor * value for name, value in term.items()}])


def _sum(terms: list[Term]) -> Term:
    total = Term()
    for term in terms:
        for name, value in term.items():
            total[name] = total.get(name, 0.0) + value
    if not all(map(math.isfinite, total.values())):
        raise _Refused("a number that is not finite")
    return {name: value for name, value in total.items() if value}


def _as_case(terms: list[Term], inputs: int) -> Case:
    case = Case([-math.inf] * inputs, [math.inf] * inputs)
    for term in terms:
        names = [name for name in term if name]
        if not any(name[0] == "X" for name in names):
            case.conditions.append(term)
            continue
        if len(names) > 1:
            raise _Refused(f"a condition that ties {names[0]} to {names[1]}")
        place, limit = int(names[0][2:]), -term.get("", 0.0) / term[names[0]]
        if term[names[0]] > 0:
            case.high[place] = min(case.high[place], limit)
        else:
            case.low[place] = max(case.low[place], limit)
    for place, sides in enumerate(zip(case.low, case.high, strict=True)):
        if not all(map(math.isfinite, sides)):
            raise _Refused(f"no bounds on both sides of X_{place}")
    return case


def _shown(expression: Any) -> str:
    """Name an expression by its operator, or a word by itself."""
    while isinstance(expression, list):
        expression = expression[0] if expression else "()"
    return repr(expression[:40])

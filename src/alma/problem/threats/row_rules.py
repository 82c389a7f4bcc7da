"""The rules that tie a row's columns together: one-hot categories and linear constraints."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.problem.threats.linear_rules import LinearRule, parse_rule
from alma.problem.threats.polytope import Polytope
from alma.problem.threats.units import Units


@dataclass(frozen=True)
class RowRules:
    """They hold for each row in time, and know nothing of how many there are."""

    names: tuple[str, ...]
    mean: Tensor
    std: Tensor
    categories: dict[str, list[int]]
    """The columns of each."""
    constraints: tuple[LinearRule, ...]

    def level(self, value: float) -> Tensor:
        """Return what the model gets for this value in each column, before it is rounded."""
        return (value - self.mean) / self.std

    def tied_to(self, rule: LinearRule) -> set[int]:
        """Return a constraint's columns, and the other members of their categories."""
        columns = set(rule.coefficients)
        return columns.union(*(own for own in self.categories.values() if columns & set(own)))

    @property
    def constrained(self) -> list[int]:
        return sorted(set().union(*map(self.tied_to, self.constraints)))

    def polytope(self, values: Tensor, sizes: Tensor, precision: float) -> Polytope:
        """Return the legal changes of rows of the `constrained` columns, in the file's units.

        No change is always legal, so a row that starts in breach may only get no worse.
        """
        columns, rules = self.constrained, self.constraints
        matrix = values.new_tensor([[r.coefficients.get(c, 0) for c in columns] for r in rules])
        touched = [[column in tied for column in columns] for tied in map(self.tied_to, rules)]
        sums = values @ matrix.T
        least = (values.new_tensor([rule.least for rule in rules]) - sums).clamp(max=0)
        most = (values.new_tensor([rule.most for rule in rules]) - sums).clamp(min=0)
        return Polytope(matrix, values.new_tensor(touched) > 0, least, most, sizes, precision)


def as_category(given: Any) -> tuple[str, ...] | None:
    """Return each column's category, or "" where it has none."""
    parts = given.split(",") if isinstance(given, str) else given
    if isinstance(parts, dict | set) or not hasattr(parts, "__iter__"):
        raise AlmaError(f"category is {given!r}. Give a name, or an empty one, for each column.")
    names = tuple("" if part is None or part != part else str(part).strip() for part in parts)
    return names if any(names) else None


@lru_cache(maxsize=16)
def row_rules(
    category: tuple[str, ...] | None, constraints: tuple[str, ...], units: Units
) -> RowRules:
    if category is not None and len(category) != len(units.names):
        raise AlmaError(
            f"category has {len(category)} names, and the data {len(units.names)} columns. "
            "Give a name, or an empty one, for each column."
        )
    categories: dict[str, list[int]] = {}
    for column, name in enumerate(category or ()):
        if name:
            categories.setdefault(name, []).append(column)
    for name, columns in categories.items():
        if len(columns) == 1:
            raise AlmaError(
                f"The category {name!r} has only the column {units.names[columns[0]]!r}, and so "
                "cannot be one-hot. Give its other columns the same name, or make this one a "
                "switch, with a low of 0, a high of 1 and an increment of 1."
            )
    mean, std = torch.tensor([units.mean, units.std], dtype=torch.float64, device="cpu")
    parsed = tuple(parse_rule(text, units.names) for text in constraints)
    return RowRules(units.names, mean, std, categories, parsed)

"""One rule for each operator, shared by gradient repair, the search for switches and token codes.

To teach alma an operator, write a file here whose `RULES` holds its `Rule`, and list it in `_ALL`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from alma.gradients.rules import (
    arithmetic,
    casts,
    comparisons,
    logic,
    lookups,
    max_pooling,
    nonlinearities,
    picks,
    python_values,
    rearranging,
    rounding,
    sampling,
)
from alma.gradients.rules.rule import Rule

_ALL = [
    *arithmetic.RULES,
    *casts.RULES,
    *comparisons.RULES,
    *logic.RULES,
    *lookups.RULES,
    *max_pooling.RULES,
    *nonlinearities.RULES,
    *picks.RULES,
    *python_values.RULES,
    *rearranging.RULES,
    *rounding.RULES,
    *sampling.RULES,
]

_NO_RULE = Rule(())
_TO_NUMBER = frozenset({"item", "__float__", "__int__", "__index__"})
_IN_PLACE_OPERATORS = frozenset(
    {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
)


def by_name(rules: Iterable[Rule]) -> dict[str, Rule]:
    """Index rules by each of their names. No name may have two."""
    table: dict[str, Rule] = {}
    for rule in rules:
        for name in rule.names:
            if name in table:
                raise ValueError(f"The operator {name!r} has two rules.")
            table[name] = rule
    return table


BY_NAME = by_name(_ALL)


def rule_for(name: str) -> Rule:
    """Return an operator's rule, which is an empty one if it needs no special treatment."""
    return BY_NAME.get(name, _NO_RULE)


def identify(func: Callable[..., Any], kwargs: dict[str, Any]) -> tuple[str, bool]:
    """Return the name that rules know `func` by, and whether this call works in place.

    `torch.round`, `Tensor.round_` and `torch.ops.aten.round.default` are all "round".
    """
    name = getattr(func, "__name__", "")
    if name == "__get__":  # a property, such as `.data`
        return getattr(getattr(func, "__self__", None), "__name__", ""), False
    # Without their underscores, these would be taken for the casts `.bool()` and `.int()`.
    if name == "__bool__":
        return "truth", False
    if name in _TO_NUMBER:
        return "item", False
    name = name.partition(".")[0]  # an overload, as in an exported program
    bare = name.strip("_").removeprefix("special_")
    if bare in _IN_PLACE_OPERATORS:
        return bare[1:], True
    suffixed = name.endswith("_") and not name.endswith("__")
    return bare, suffixed or bare == "setitem" or bool(kwargs.get("inplace"))

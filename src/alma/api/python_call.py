"""Record a call of a public function, so that a report can suggest the next."""

import os
from collections.abc import Mapping
from typing import Any

from alma.auditing.call import Call, Option
from alma.loading.named_goals import as_keywords
from alma.problem.threats.threat import Threat

_NOT_THE_USERS = ("mixed_sizes",)


def python_call(function: str, options: Mapping[str, Any]) -> Call:
    given = {k: v for k, v in options.items() if v is not None and k not in _NOT_THE_USERS}
    if given.get("threat") is Threat:
        del given["threat"]
    given |= as_keywords(given.get("goal"))
    recorded = tuple(Option(name, _literal(value)) for name, value in given.items())
    return Call(function, options=recorded, in_python=True)


def _literal(value: Any) -> Any:
    """Return a value that can be written out, or else None."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple | list):
        members = [_literal(member) for member in value]
        return None if None in members else members
    return value if type(value) in (str, int, float, bool) else None

"""Fill a template. Everything is escaped, and every picture is embedded."""

import re
from functools import cache, partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from alma.auditing import gate_wording
from alma.auditing.gate_wording import Findings, budget
from alma.auditing.rulings import exit_code
from alma.report import wording
from alma.text import number, percent, printable


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("alma.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters |= {
        "number": number,
        "percent": percent,
        "exit_code": exit_code,
        "unbroken": _unbroken,
        "command": _with_whole_flags,
    }
    return environment


def render(template: str, summary: Findings, **values: Any) -> str:
    shared = {
        "summary": summary,
        "gate_wording": gate_wording,
        "origin": summary.origin,
        "budget": partial(budget, summary),
    }
    return _environment().get_template(template).render(wording=wording, **shared, **values)


def _unbroken(text: str) -> str:
    return text.replace(" %", "\N{NO-BREAK SPACE}%")


def _with_whole_flags(text: str) -> Markup:
    """Keep a line from breaking at the hyphens of a flag."""
    escaped = str(escape(printable(text)))
    return Markup(re.sub(r"(?<!\S)--[a-z-]{1,24}", r"<kbd>\g<0></kbd>", escaped))

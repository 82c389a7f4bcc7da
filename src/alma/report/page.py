"""Fill a template. Everything is escaped, and every picture is embedded."""

import base64
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from alma.results import wording
from alma.results.gate import exit_code


@dataclass(frozen=True)
class Panel:
    caption: str
    source: str


def render(template: str, summary: wording.Findings, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("alma.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else wording.printable(value),
    )
    environment.filters |= {
        "number": wording.number,
        "exit_code": exit_code,
        "unbroken": _unbroken,
        "command": _with_whole_flags,
    }
    shared = {
        "summary": summary,
        "origin": summary.origin,
        "budget": partial(wording.budget, summary),
    }
    return environment.get_template(template).render(wording=wording, **shared, **values)


def _unbroken(text: str) -> str:
    return text.replace(" %", "\N{NO-BREAK SPACE}%")


def _with_whole_flags(text: str) -> Markup:
    """Keep a line from breaking at the hyphens of a flag."""
    escaped = str(escape(wording.printable(text)))
    return Markup(re.sub(r"(?<!\S)--[a-z-]{1,24}", r"<kbd>\g<0></kbd>", escaped))


def data_uri(content: bytes, kind: str, medium: str = "image") -> str:
    return f"data:{medium}/{kind};base64,{base64.b64encode(content).decode()}"

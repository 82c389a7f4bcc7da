"""Format 1 stored a run's call only as text. Read its options back."""

import ast
import re
import shlex
from typing import Any

from alma.auditing.call import Call, Option
from alma.problem.goals.built_in import BUILT_IN

_WITHOUT_A_VALUE = {
    *("overwrite", "json", "universal", "smallest", "encoder_only", "skip_unreadable", "repairs"),
    *("run_code", "prove", "tighten", "ablation"),
}
_REPEATED = ("eps", "latent", "option", "place")


def call_of(origin: dict[str, Any]) -> Call:
    call = (_from_python if origin["command"].startswith("alma.") else _from_command)(origin)
    if window := call.value("window"):  # which never overlapped
        return call.given(window=int(window), stride=int(window))
    return call


def _from_command(origin: dict[str, Any]) -> Call:
    function, *words = shlex.split(origin["command"])[1:] or ["audit"]
    options: dict[str, Any] = {}
    while words:
        flag, has_value, value = words.pop(0).partition("=")
        if not flag.startswith("--") or flag == "--":
            continue
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        if name in _WITHOUT_A_VALUE:
            options[name] = not flag.startswith("--no-")
            continue
        value = value if has_value or not words else words.pop(0)
        options[name] = [*options.get(name, ()), value] if name in _REPEATED else value
    return Call(function, (origin["model"], origin["data"])).given(**options)


def _from_python(origin: dict[str, Any]) -> Call:
    call = ast.parse(origin["command"], mode="eval").body
    assert isinstance(call, ast.Call)
    texts = {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}
    values = {name: _value(name, text) for name, text in texts.items() if text != "None"}
    # A goal's own settings stand between these two.
    names = list(origin["settings"])
    of_goal = names[names.index("threat") + 1 : names.index("norm")] if "threat" in names else []
    name = origin["settings"].get("goal", "damage")
    if name not in BUILT_IN or set(of_goal) & values.keys() - {"threshold"}:
        values = {key: value for key, value in values.items() if key not in of_goal}
        values["goal"] = None
    options = tuple(Option(key, value) for key, value in values.items())
    return Call("audit", options=options, in_python=True)


def _value(name: str, text: str) -> Any:
    """Parse an option's value. Return None, which prints as a variable, where only its name or its
    digest was stored."""
    if name in ("threat", text) or re.search("[0-9a-f]{64}", text):
        return None
    return ast.literal_eval(re.sub(r"(?<![\w'./])inf\b(?!['./])", "'inf'", text))

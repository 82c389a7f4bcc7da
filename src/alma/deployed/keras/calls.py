"""Read which layer of a functional model is called on what, in the formats of Keras 2 and 3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from alma.deployed.keras.values import plain


@dataclass(frozen=True)
class Output:
    """One of the tensors that one call of a layer returns."""

    layer: str
    call: int
    index: int


@dataclass(frozen=True)
class Call:
    args: list[Any]
    kwargs: dict[str, Any]

    def sources(self) -> list[Output]:
        """Return the outputs that it reads, each once."""
        return list(dict.fromkeys(outputs_in([self.args, self.kwargs])))

    def given(self, tensors: dict[Output, Any]) -> "Call":
        return Call(*replaced([self.args, self.kwargs], tensors.__getitem__))


def read_call(node: Any) -> Call:
    if isinstance(node, dict) and "args" in node:
        return Call(read_outputs(node["args"]), read_outputs(node.get("kwargs", {})))
    # Keras 2 lists the tensors of the first argument, and repeats the keywords after each.
    keywords: dict[str, Any] = {}

    def output(value: Any) -> Any:
        if not _is_listed(value):
            return None
        keywords.update(*value[3:])
        return plain(value[2]) if value[0] == "_CONSTANT_VALUE" else Output(*value[:3])

    first = plain(node, output)
    if isinstance(first, list) and len(first) == 1 and not _is_listed(node):
        first = first[0]
    return Call([first], read_outputs(keywords))


def read_outputs(value: Any) -> Any:
    """Decode `value`, with an `Output` for each tensor that it names."""
    return plain(value, _output)


def outputs_in(value: Any) -> list[Output]:
    found: list[Output] = []
    replaced(value, found.append)
    return found


def replaced(value: Any, change: Callable[[Output], Any]) -> Any:
    if isinstance(value, dict):
        return {key: replaced(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(replaced(member, change) for member in value)
    return change(value) if isinstance(value, Output) else value


def _output(value: Any) -> Output | None:
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        value = value["config"]["keras_history"]
    return Output(*value[:3]) if _is_listed(value) else None


def _is_listed(value: Any) -> bool:
    if not isinstance(value, list) or len(value) not in (3, 4):
        return False
    return isinstance(value[0], str) and isinstance(value[1], int)

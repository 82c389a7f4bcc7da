"""See inside TorchScript, by running its graph one operation at a time from Python.

A `TorchFunctionMode` does not see the operations of the TorchScript runtime, but does see these.
"""

import operator
import re
import threading
import warnings
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from alma.errors import tolerating

Values = dict[int, Any]


def _index(parts: Sequence[Any]) -> Any:
    index = tuple(slice(None) if part is None else part for part in parts)
    return index[0] if len(index) == 1 else index


def _put(target: Any, parts: Sequence[Any], values: Any, accumulate: bool) -> Any:
    if accumulate:
        return torch.ops.aten.index_put_(target, parts, values, True)
    target[_index(parts)] = values
    return target


def _changing(change: Callable[..., Any]) -> Callable[..., Any]:
    def call(container: Any, *args: Any) -> Any:
        change(container, *args)
        return container

    return call


def _set_attribute(owner: Any, value: Any) -> None:
    if owner is not None:
        raise NotImplementedError("the graph changes its module")


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *members: list(members),
    "prim::TupleConstruct": lambda *members: members,
    "prim::DictConstruct": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::NumToTensor": torch.tensor,
    "prim::unchecked_cast": lambda value: value,
    "prim::RaiseException": _raise,
    "prim::data": lambda tensor: tensor.data,
    "prim::SetAttr": _set_attribute,
    # The only objects that are made and entered are `no_grad` blocks, whose graph we keep anyway.
    **dict.fromkeys(
        ("prim::CreateObject", "prim::Enter", "prim::Exit", "prim::Uninitialized", "aten::warn"),
        lambda *_: None,
    ),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": _changing(operator.setitem),
    "aten::append": _changing(list.append),
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::pop": lambda container, *args: container.pop(*args),
    "aten::len": len,
    "aten::format": lambda text, *parts: text.format(*parts),
    "aten::Bool": bool,
    "aten::Int": int,
    "aten::Float": float,
    # Spelled as in Python, because that is how their rules know them.
    "aten::index": lambda table, parts: table[_index(parts)],
    "aten::index_put_": _put,
    "aten::embedding": lambda table, index, *_: nn.functional.embedding(index, table),
}


@dataclass(frozen=True)
class _Block:
    inputs: list[int]
    steps: list[tuple[Callable[..., Any], list[int], list[int], bool]]
    """Each node's function, inputs and outputs, and whether it returns a sequence of those."""
    outputs: list[int]

    def __call__(self, values: Values, *given: Any) -> list[Any]:
        values.update(zip(self.inputs, given, strict=True))
        for function, inputs, outputs, several in self.steps:
            result = function(values, *(values[number] for number in inputs))
            values.update(zip(outputs, result if several else [result], strict=several))
        return [values[number] for number in self.outputs]


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _compiled(block: Any) -> _Block:
    steps = []
    for node in block.nodes():
        outputs = _numbers(node.outputs())
        several = len(outputs) > 1 or node.kind().endswith(("Unpack", "::If", "::Loop"))
        steps.append((_function(node), _numbers(node.inputs()), outputs, several))
    return _Block(_numbers(block.inputs()), steps, _numbers(block.outputs()))


def _function(node: Any) -> Callable[..., Any]:
    kind, blocks = node.kind(), [_compiled(block) for block in node.blocks()]
    if kind == "prim::If":
        return lambda values, condition: blocks[not condition](values)
    if kind == "prim::Loop":
        return partial(_loop, blocks[0])
    if kind == "prim::Constant":
        constant = None if "Function" in node.output().type().kind() else node.output().toIValue()
        return lambda _: list(constant) if isinstance(constant, list) else constant
    if kind == "prim::GetAttr":
        name = node.s("name")
        return lambda _, owner: getattr(owner, name)
    if kind.endswith("Unpack"):
        return lambda _, members: members
    if kind == "prim::ConstantChunk":
        chunks, dim = node.i("chunks"), node.i("dim")
        return lambda _, tensor: tensor.chunk(chunks, dim)
    if kind == "prim::TupleConstruct" and "NamedTuple" in node.output().type().str():
        fields = re.findall(r"(\w+) :", node.output().type().str())
        record: Any = namedtuple("Returned", fields)  # type: ignore[misc]
        return lambda _, *members: record(*members)
    if kind in _IN_PYTHON:
        return lambda _, *args: _IN_PYTHON[kind](*args)
    space, name = kind.split("::")
    function = getattr(getattr(torch.ops, space), name)
    named = [a.name for a in torch._C.parse_schema(node.schema()).arguments if a.kwarg_only]

    def call(_: Values, *args: Any) -> Any:
        first = len(args) - len(named)
        return function(*args[:first], **dict(zip(named, args[first:], strict=True)))

    return call


def _loop(body: _Block, values: Values, most: int, going: bool, *carried: Any) -> Sequence[Any]:
    turn, state = 0, list(carried)
    while going and turn < most:
        going, *state = body(values, turn, *state)
        turn += 1
    return state


_PROGRAMS: WeakKeyDictionary[Any, _Block | None] = WeakKeyDictionary()
"""None for a graph that only the TorchScript runtime can run."""
_NATIVE: dict[Any, Any] = {
    kind: vars(kind).get("__call__") for kind in (torch._C.ScriptMethod, torch._C.ScriptFunction)
}
_LISTENERS: dict[int, Callable[[], None]] = {}
_LOCK = threading.Lock()


def _interpreted(script: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if script not in _PROGRAMS:
        _PROGRAMS[script] = _compiled(script.inlined_graph)
    program = _PROGRAMS[script]
    if program is None:
        raise NotImplementedError
    given = [script.owner, *args] if isinstance(script, torch._C.ScriptMethod) else list(args)
    given += [kwargs.get(a.name, a.default_value) for a in script.schema.arguments[len(given) :]]
    return program({}, *given)[0]


def _call(script: Any, *args: Any, **kwargs: Any) -> Any:
    native, listener = _NATIVE[type(script)].__get__(script), _LISTENERS.get(threading.get_ident())
    if listener is None:
        return native(*args, **kwargs)
    with tolerating(Exception):
        return _interpreted(script, args, kwargs)
    result = native(*args, **kwargs)  # which raises again if the input was at fault
    _PROGRAMS[script] = None
    listener()
    return result


@contextmanager
def interpreting(model: nn.Module, on_opaque: Callable[[], None]) -> Iterator[None]:
    """Interpret the TorchScript that this thread calls. Call `on_opaque` where we cannot."""
    can_patch = _can_patch()
    if not can_patch and any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        on_opaque()
    with _patched(on_opaque) if can_patch else nullcontext():
        yield


@cache
def _can_patch() -> bool:
    """Whether calls of TorchScript can be intercepted in this version of PyTorch.

    That means patching private classes, so it is first tried on a tiny function.
    """
    if not all(_NATIVE.values()):
        return False
    with tolerating(Exception), warnings.catch_warnings(action="ignore"):
        function = torch.jit.CompilationUnit("def same(x: int):\n    return x\n").same
        with _patched(lambda: None):
            return function(3) == 3 and _PROGRAMS.get(function) is not None
    return False


@contextmanager
def _patched(on_opaque: Callable[[], None]) -> Iterator[None]:
    with _LOCK:
        _LISTENERS[threading.get_ident()] = on_opaque
        for kind in _NATIVE:
            kind.__call__ = _call
    try:
        yield
    finally:
        with _LOCK:
            del _LISTENERS[threading.get_ident()]
            for kind, native in () if _LISTENERS else _NATIVE.items():
                kind.__call__ = native

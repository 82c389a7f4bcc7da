"""Results to and from strict JSON, in which NaN is null and infinity is "inf"."""

import dataclasses
import math
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_plain(member) for key, member in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(member) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def from_plain(kind: type[T], value: Any) -> T:
    return cast(T, _convert(kind, value))


def _convert(kind: Any, value: Any) -> Any:
    if get_origin(kind) is UnionType:  # always `Something | None`
        return None if value is None else _convert(get_args(kind)[0], value)
    if get_origin(kind) is tuple:
        return tuple(_convert(get_args(kind)[0], member) for member in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _convert(hints[name], value[name]) for name in hints if name in value})
    if kind is float:
        return math.nan if value is None else float(value)
    return value

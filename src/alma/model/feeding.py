"""Hand a batch to a model in the form that it takes, with the arguments of each input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.model.nested import map_tensors, tensors_in


@dataclass(frozen=True)
class Form:
    """A rearrangement of each input's values."""

    words: str
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor] = lambda outputs: outputs
    """Puts the values back in their order. A reshape does the rest."""


FORMS = {
    "flat": Form("flattened", lambda x: x.flatten(1)),
    "channel": Form("given a channel axis", lambda x: x.unsqueeze(1)),
    "no channel": Form("given without its channel axis", lambda x: x.squeeze(1)),
    "frame": Form("given as a video of one frame", lambda x: x.unsqueeze(2)),
    "channels last": Form(
        "given with its first axis last",
        lambda x: x.movedim(1, -1).contiguous(),
        lambda y: y.movedim(-1, 1),
    ),
    "time first": Form(
        "given as (time, batch, columns), as recurrent layers take it by default",
        lambda x: x.transpose(0, 1).contiguous(),
        lambda y: y.transpose(0, 1),
    ),
    "time first from last": Form(
        "given as (time, batch, columns), with its last axis for the time",
        lambda x: x.movedim(-1, 0).contiguous(),
        lambda y: y.movedim(0, -1),
    ),
}
TIME_FIRST = {"time first": 1, "time first from last": 2}
"""The forms that put time before the batch, and the axis that they take it from."""


def checked_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Turn arrays and lists of numbers into tensors."""
    if not isinstance(arguments, Mapping | None):
        raise AlmaError('Give arguments by name, as in arguments={"label": labels}.')
    return {name: _checked_argument(name, value) for name, value in (arguments or {}).items()}


def _checked_argument(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    if not isinstance(value, list) and not (hasattr(value, "__array__") and np.ndim(value)):
        return value
    members = list(value)
    if all(isinstance(member, str) for member in members):
        return members
    try:
        return torch.from_numpy(np.array(members))
    except (TypeError, ValueError) as error:
        raise AlmaError(
            f"The rows of the argument {name!r} differ in shape or kind. Give one tensor."
        ) from error


def has_rows(argument: Any) -> bool:
    """Tell an argument with a row for each input from one that all inputs share."""
    return isinstance(argument, list) or (isinstance(argument, Tensor) and argument.ndim > 0)


def arguments_for(
    arguments: Mapping[str, Any], indices: Sequence[int] | None, given: Tensor, count: int
) -> dict[str, Any]:
    """Return the arguments of the inputs `given`, on their device and in their precision."""
    chosen = {}
    for name, value in arguments.items():
        if has_rows(value):
            rows = [i % len(value) for i in range(count)] if indices is None else list(indices)
            value = value[rows] if isinstance(value, Tensor) else [value[row] for row in rows]
        if isinstance(value, Tensor):
            value = value.to(given.device, given.dtype if value.is_floating_point() else None)
        chosen[name] = value
    return chosen


def in_batches(
    run: Callable[[list[int]], tuple[Tensor, Any]], count: int, size: int
) -> tuple[Tensor, Any]:
    """Call `run` with exactly `size` row numbers at a time, and join what it returns."""
    starts = range(0, count, size)
    parts = [run([min(first + i, count - 1) for i in range(size)]) for first in starts]
    columns = zip(*map(tensors_in, parts), strict=True)

    def joined(first: Tensor) -> Tensor:
        column = next(columns)
        return torch.cat(column)[:count] if first.shape[:1] == (size,) else first

    return map_tensors(joined, parts[0])

"""A threat's limits on single values: read as people give them, and cut to one batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.problem.threats.eps import parse_number

_SIGNS = {"up": 1, "down": -1, "": 0}


def as_limit(name: str, value: Any) -> Tensor:
    """Return a private copy in float64, so that no limit is rounded outward."""
    try:
        value = parse_number(value, name) if isinstance(value, str) else value
        limit = torch.asarray(value, dtype=torch.float64, device="cpu", requires_grad=False).clone()
    except (TypeError, ValueError, RuntimeError):
        raise AlmaError(f"{name} is {value!r}. Give a number, or a tensor of them.") from None
    if limit.isnan().any():
        raise AlmaError(f"{name} holds NaN. Give a number for every value.")
    return limit


def as_sizes(name: str, value: Any) -> Tensor:
    sizes = as_limit(name, value)
    if (sizes < 0).any() or sizes.isinf().any():
        raise AlmaError(f"{name} must be finite, and 0 or more, for every value.")
    return sizes


def as_signs(value: Any) -> Tensor | None:
    """Return 1 where a value may only rise, −1 where it may only fall, and else 0."""

    def signs(given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [signs(part) for part in given]
        if given is None or isinstance(given, str):
            return _SIGNS.get((given or "").strip().lower(), 2)
        return given

    limit = as_limit("only", signs(value.split(",") if isinstance(value, str) else value))
    if (limit != limit.sign()).any():
        raise AlmaError(f"only is {value!r}. Give up, down or nothing, for all values or for each.")
    return limit if limit.any() else None


def as_bounds(value: Any) -> tuple[Tensor, Tensor]:
    sides = value.split(",") if isinstance(value, str) else value
    if not hasattr(sides, "__len__") or len(sides) != 2:
        raise AlmaError("bounds must be a pair (low, high), such as (0, 1).")
    ends = zip(sides, (-torch.inf, torch.inf), strict=True)
    low, high = (as_limit("bounds", end if side is None else side) for side, end in ends)
    try:
        if (low <= high).all():
            return low, high
    except RuntimeError:
        raise AlmaError("The low and the high bounds differ in shape. Give them one.") from None
    raise AlmaError("A low bound lies above its high bound. Give (low, high).")


def check_shape(name: str, limit: Tensor, whole: Sequence[int]) -> None:
    sides = zip(reversed(limit.shape), reversed(whole), strict=False)
    if limit.ndim > len(whole) or any(own not in (1, side) for own, side in sides):
        raise AlmaError(
            f"{name} has shape {tuple(limit.shape)}. Give one that broadcasts against one input, "
            f"{tuple(whole[1:])}, or against all, {tuple(whole)}."
        )


def for_batch(limit: Tensor, batch: Tensor, indices: Sequence[int] | None) -> Tensor:
    """Pick the batch's rows of a limit that has a row for each input.

    With no `indices`, take the largest value over all rows, as a shared perturbation needs.
    """
    if limit.ndim == batch.ndim and len(limit) > 1:
        limit = limit.amax(0) if indices is None else limit[list(indices)]
    return limit.to(batch).expand_as(batch)


def tolerance_for(tolerance: Any, batch: Tensor, indices: Sequence[int] | None) -> Tensor:
    """Return a batch's tolerance from None, a tensor, or a mask that fits itself to the batch."""
    if callable(tolerance):
        return tolerance(batch, indices).to(batch).expand_as(batch)
    return for_batch(torch.ones(()) if tolerance is None else tolerance, batch, indices)

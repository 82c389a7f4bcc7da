"""What the user has said about a model, checked, and what its loader knows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.model.scalers import Scaler


@dataclass(frozen=True)
class Hints:
    """The keywords of `Autoencoder`. Stored digests depend on their order."""

    value_range: tuple[float, float] | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    latent: tuple[str, ...] | None
    layers: tuple[str, ...] | None
    output: int | str | Callable[[Any], Tensor] | None
    surrogates: Mapping[str, Callable[..., Tensor]]
    encoder_only: bool
    # Digests leave these out while they are None, as they were before they existed.
    form: str | None = None
    multiple: int | None = None
    batch: int | Literal["several"] | None = None
    row: tuple[int, int] | None = None
    forecast: bool = False
    returns_score: bool = False


@dataclass(frozen=True)
class About:
    """What a loader knows of a model."""

    notes: Sequence[str] = ()
    """Sentences for the report."""
    input_shape: Sequence[int] | None = None
    source: dict[str, Any] | None = None
    """The arguments of the `alma.load` call that made it, as they were typed."""
    working_folder: Path | None = None
    """Where that call was made."""
    files: Sequence[Path] = ()
    """The files that it was made from."""
    loaded: str | None = None
    """A digest of the weights that `source` gave."""
    warnings: Sequence[str] = ()
    """Reasons to think that the audit is not of the model as its owner runs it."""
    range_doubt: str = ""
    """A warning that the model's value range may be wrong. It fails the `reconstructs` check until
    the user names the range."""
    range_is_named: bool = False
    sample_rate: int | None = None
    audio_channels: int | None = None
    units: Literal["known", "stated", "guessed"] = "stated"
    """How sure the value range is. If another range reconstructs better, a "guessed" one is
    replaced, and a "stated" one gets a warning."""
    scaler: Scaler | None = None
    """What the data passes before it is an input. An eps is in its units."""
    threshold: float | None = None
    """A detector's own, for the entry "score" of what it returns."""
    had_own_call: bool = False
    """Whether the wrapper that this one was made from has a hook, or a forward of its own."""
    is_detector: bool = False
    """Whether the question is about alarms, so that one number for each input may be a score."""


def plain_numbers(name: str, values: Any) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = torch.as_tensor(values, dtype=torch.float64).flatten()
    # The model reads them in single precision.
    usable = numbers.float().isfinite() & ((1 / numbers.float()).isfinite() | (name != "std"))
    if not len(numbers) or not usable.all() or (name == "std" and (numbers < 0).any()):
        raise AlmaError(
            f"{name} (--{name}) is {', '.join(f'{n:g}' for n in numbers.tolist()) or 'empty'}. "
            f"Give finite numbers{' above 0' if name == 'std' else ''}, one or one per channel."
        )
    return tuple(numbers.tolist())


def plain_names(names: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return (names,) if isinstance(names, str) else tuple(names) if names else None


def checked_range(value_range: tuple[float, float] | None) -> tuple[float, float] | None:
    if value_range is None:
        return None
    largest = torch.finfo(torch.float32).max / 2
    if len(value_range) != 2 or not -largest < value_range[0] < value_range[1] < largest:
        raise AlmaError(
            f"value_range (--value-range) is {value_range}. Give low and high, such as -1,1."
        )
    return float(value_range[0]), float(value_range[1])


def checked_row(row: Sequence[int] | None) -> tuple[int, int] | None:
    if row is None:
        return None
    if not isinstance(row, Sequence) or len(row) != 2 or row[0] not in (1, 2):
        raise AlmaError(f"row is {row!r}. Give the axis of time, 1 or 2, and an index: (1, -1).")
    return row[0], row[1]


def affine(hints: Hints) -> list[Tensor]:
    """Return the scale and shift that turn the user's units into the model's."""
    low, high = hints.value_range or (0.0, 1.0)
    centre = torch.tensor(hints.mean or (0.0,), dtype=torch.float64)
    width = torch.tensor(hints.std or (1.0,), dtype=torch.float64)
    if len({len(centre), len(width)} - {1}) > 1:
        raise AlmaError("mean and std (--mean, --std) must have one value, or one per channel.")
    return list(torch.broadcast_tensors((high - low) / width, (low - centre) / width))


def require_submodules(model: nn.Module, hint: str, names: Sequence[str]) -> None:
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if name.partition("#")[0] not in known:
            raise AlmaError(
                f"{hint} names {name!r}, which the model does not have. Use a name from "
                f"named_modules(), such as: {', '.join(known[:12])}."
            )

"""Find tensors in whatever a `forward` returns."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from alma.errors import AlmaError

Path = tuple[Any, ...]

_RECONSTRUCTION = re.compile(r"recon|hat|^x_?rec|^sample$|^decoded$|^out(put)?$", re.IGNORECASE)
_DEEPEST = 4


class NoReconstruction(AlmaError):
    """The model ran, and returned something else."""

    def __init__(self, message: str, returned: Any = None) -> None:
        super().__init__(message)
        self.shapes = [tuple(tensor.shape) for _, tensor in float_tensors(returned)]

    def has_a_row_each(self, count: int) -> bool:
        return all(shape[:1] in ((count,), ()) for shape in self.shapes)

    def has_a_number_each(self, count: int) -> bool:
        return self.shapes in ([(count,)], [(count, 1)])

    def has_a_vector_each(self, count: int) -> bool:
        """Whether it returned only a list of numbers for each input, as a classifier does."""
        return self.has_a_row_each(count) and all(len(shape) <= 2 for shape in self.shapes)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, torch.distributions.Distribution):
        return {"mean": value.mean}
    return {} if isinstance(value, torch.nn.Module) else dict(getattr(value, "__dict__", {}))


def float_tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield path, value
    elif len(path) < _DEEPEST:
        for key, member in _members(value).items():
            yield from float_tensors(member, (*path, key))


def first_tensor(value: Any) -> Tensor | None:
    return next((tensor for _, tensor in float_tensors(value)), None)


def follow(value: Any, path: Path) -> Any:
    for key in path:
        members = _members(value)
        if key in members:
            value = members[key]
        elif isinstance(key, int) and -len(members) <= key < len(members):
            value = list(members.values())[key]
        else:
            raise AlmaError(
                f"The model's return value has no entry {key!r}. "
                f"Set output to one of: {', '.join(map(repr, members)) or 'None'}."
            )
    return value


def find_reconstruction(returned: Any, given: Tensor) -> Path:
    """Pick the entry of `returned` that reconstructs `given`."""
    if isinstance(returned, Tensor):
        return ()
    fitting = {
        path: tensor.detach().reshape(given.shape).to(given)
        for path, tensor in float_tensors(returned)
        if tensor.numel() == given.numel()
    }
    # Many VAEs also return their input. Auditing that would call any model robust.
    candidates = {path: t for path, t in fitting.items() if not _is_rescaled_copy(t, given)}
    if not candidates and len(fitting) == 1 and _is_constant(given):
        candidates = fitting
    if not candidates:
        raise NoReconstruction(
            f"The model returns a {type(returned).__name__} with no reconstruction of shape "
            f"{tuple(given.shape)} in it. Say how to get one with Autoencoder(model, output=...).",
            returned,
        )
    named = [path for path in candidates if _RECONSTRUCTION.search(str(path[-1]))]
    errors = {path: float((candidates[path] - given).norm()) for path in named or candidates}
    # A denoiser may also return its corrupted input, which can be the nearer of the two.
    close = [path for path, error in errors.items() if error < (given - given.mean()).norm()]
    if not named and any(not torch.equal(candidates[p], candidates[close[0]]) for p in close):
        raise AlmaError(
            f"Entries {' and '.join(map(describe, close))} of the model's return value all "
            "resemble its input. Say which is the reconstruction, with output=... (--output)."
        )
    return min(errors, key=errors.__getitem__)


def _is_constant(tensor: Tensor) -> bool:
    return bool(tensor.min() == tensor.max())


def _is_rescaled_copy(tensor: Tensor, given: Tensor) -> bool:
    if _is_constant(given):
        return torch.equal(tensor, given)
    pair = torch.stack([tensor.flatten(), given.detach().flatten()]).cpu().double()
    return bool(torch.corrcoef(pair)[0, 1] > 1 - 1e-10)


def describe(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)

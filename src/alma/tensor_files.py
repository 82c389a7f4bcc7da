"""Safetensors files."""

from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from alma.atomic import write_bytes
from alma.errors import AlmaError


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    # Cloned, because safetensors refuses tensors that share memory.
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    write_bytes(path, safetensors.torch.save(plain, metadata))


def read_tensors(path: Path, without: Collection[str] = ()) -> dict[str, Tensor]:
    """Return copies. The library's own tensors map the file, which Windows then cannot replace."""
    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name not in without]  # noqa: SIM118
            return {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise AlmaError(
            f"{path} is missing, truncated or not a safetensors file ({error}). "
            "Copy it again, or delete it and repeat the command that made it."
        ) from error


def read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}

"""Open a .keras or .h5 file, and check what it declares before anything large is read."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alma.deployed.declared import require_size
from alma.deployed.extras import framework
from alma.deployed.keras.refusals import Damaged, not_self_contained, without_a_model
from alma.errors import AlmaError

_WEIGHTS = "model.weights.h5"
_SMALL = 2**24
_MOST_SHRINKING = 100
"""Keras does not compress its archives, and no packer shrinks trained weights so much."""


@dataclass(frozen=True)
class Origin:
    """The Keras that wrote a file, which decides what its words mean."""

    version: tuple[int, int]
    backend: str = ""

    def __str__(self) -> str:
        return "{}.{}".format(*self.version)


@dataclass(frozen=True)
class Saved:
    config: Any
    origin: Origin
    arrays: dict[str, Any]
    """The HDF5 datasets by path. Their values are not yet read."""
    by_name: Any = None
    """In an .h5 file, the group with a member for each layer."""


@contextmanager
def opened(path: Path) -> Iterator[Saved]:
    require_size(path, path.stat().st_size)
    h5py = framework("h5py", "keras")
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    if is_archive:
        config, metadata, weights = _members(path)
        with h5py.File(io.BytesIO(weights), "r") as store:
            origin = Origin(version_of(json.loads(metadata)["keras_version"]))
            yield Saved(json.loads(config), origin, _arrays(path, store))
        return
    with h5py.File(path, "r", locking=False) as store:
        arrays = _arrays(path, store)
        if "model_config" not in store.attrs:
            raise without_a_model(path)
        said = {**store["model_weights"].attrs, **store.attrs}
        origin = Origin(version_of(text(said["keras_version"])), text(said.get("backend", "")))
        yield Saved(json.loads(said["model_config"]), origin, arrays, store["model_weights"])


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def version_of(words: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", words)[:2]
    return int(major), int(minor)


def _members(path: Path) -> list[bytes]:
    with zipfile.ZipFile(path) as archive:
        require_size(path, sum(member.file_size for member in archive.infolist()))
        if "model.weights.npz" in archive.namelist():
            raise AlmaError(
                f"{path} keeps its weights as pickles, in an .npz. Opening one runs code, so alma "
                "never does. If you trust it, load it with Keras, and save it with model.save."
            )
        return [_member(archive, name) for name in ("config.json", "metadata.json", _WEIGHTS)]


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    member = archive.getinfo(name)
    # The other methods unpack all that they are given, whatever size was declared.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Damaged(f"{name} is packed in a way that Keras does not use")
    if member.file_size > max(_SMALL, _MOST_SHRINKING * member.compress_size):
        raise Damaged(f"{name} unpacks from {member.compress_size:,} to {member.file_size:,} bytes")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _arrays(path: Path, store: Any) -> dict[str, Any]:
    h5py = framework("h5py", "keras")
    names: list[str] = []
    store.visit_links(names.append)
    arrays = {}
    for name in names:
        if not isinstance(store.get(name, getlink=True), h5py.HardLink):
            raise not_self_contained(path, name)
        found = store[name]
        if isinstance(found, h5py.Dataset):
            if found.external or found.is_virtual:
                raise not_self_contained(path, name)
            arrays[name.replace("\\", "/")] = found  # as Keras 2 wrote them on Windows
    require_size(path, sum(array.nbytes for array in arrays.values()))
    return arrays

"""NumPy, safetensors and IDX files, mapped from disk so that memory follows the batch."""

import gzip
import math
import os
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from alma.errors import AlmaError, first_line
from alma.file_kinds import require_kind
from alma.notes import Caution, Note

MOST_UNPACKED_BYTES = 64 * 2**30

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SUFFIXES = (".npy", ".npz", ".safetensors", ".gz")
_REMEDY = (
    "Save pictures as PNG, sounds as WAV or FLAC, a table as CSV or Parquet, and an array with "
    "numpy.save."
)
_USUAL_KEYS = ("images", "x_test", "x", "data", "arr_0")
_DAMAGED: tuple[type[Exception], ...] = (
    OSError,
    ValueError,
    EOFError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
    SafetensorError,
)

Mapped = Callable[[], Any]


def map_array_file(path: Path, key: str | None) -> tuple[Mapped, list[Note]]:
    """Return a function that maps the file's array afresh, and notes on what else it holds."""
    notes: list[Note] = []
    try:
        if path.suffix.lower() == ".npz":
            mapped = _npz(path, key, notes)
        elif path.suffix.lower() == ".safetensors":
            mapped = _safetensors(path, key, notes)
        elif path.suffix.lower() == ".npy":
            mapped = _npy(path.open("rb"), notes)
        else:
            mapped = _idx(path, notes)
        mapped()
    except AlmaError:
        raise
    except _DAMAGED as error:
        suffix = path.suffix.lower()
        require_kind(path, (suffix[1:], "zip") if suffix in _SUFFIXES else (), _REMEDY)
        if suffix not in _SUFFIXES and "idx" not in path.name.lower():
            kind = f"{suffix} files" if suffix else "files like it"
            raise AlmaError(
                f"{path} has no IDX header, and alma reads no {kind}. {_REMEDY}"
            ) from error
        raise AlmaError(
            f"{path} is truncated or not an array of numbers ({first_line(error)}). {_REMEDY}"
        ) from error
    return mapped, notes


def _npy(file: IO[bytes], notes: list[Note]) -> Mapped:
    formats = np.lib.format
    version = formats.read_magic(file)
    header = formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which alma never loads")
    offset = file.tell()
    file.seek(offset + math.prod(shape) * dtype.itemsize)
    _note_rest(file, notes)
    return lambda: np.memmap(file, dtype, "r", offset, shape, "F" if fortran else "C")


def _note_rest(file: IO[bytes], notes: list[Note]) -> None:
    if file.read(1):  # as when numpy.save is called twice on one open file
        notes.append(Note(Caution.FURTHER_ARRAYS))


def _chosen(
    path: Path, names: Collection[str], key: str | None, word: str, notes: list[Note]
) -> str:
    usual = [name for name in names if name.lower() in _USUAL_KEYS or len(names) == 1]
    key = usual[0] if key is None and len(usual) == 1 else key
    if key is None or key not in names:
        raise AlmaError(
            f"{path} holds the {word}s {', '.join(list(names)[:12]) or '(none)'}. "
            f"Name the one to read, as in {path.name}:{next(iter(names), 'images')}."
        )
    others = [name for name in names if name != key]
    notes += Note.of(Caution.OTHER_ARRAYS, word=word, key=key).about(others)
    return key


def _safetensors(path: Path, key: str | None, notes: list[Note]) -> Mapped:
    name = _chosen(path, safe_open(path, "pt").keys(), key, "tensor", notes)
    return lambda: safe_open(path, "pt").get_tensor(name)


def _npz(path: Path, key: str | None, notes: list[Note]) -> Mapped:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        key = _chosen(path, members, key, "array", notes)
        _check_unpacked(path, members[key].file_size)
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the mapping)
        with archive.open(members[key]) as packed:
            shutil.copyfileobj(packed, copy)
    copy.seek(0)
    return _npy(copy, notes)


def _idx(path: Path, notes: list[Note]) -> Mapped:
    zipped = path.suffix.lower() == ".gz"
    file: Any = gzip.open(path) if zipped else path.open("rb")  # noqa: SIM115
    zero, code, rank = struct.unpack(">HBB", file.read(4))
    if zero or code not in _IDX_TYPES:
        if zipped:
            raise AlmaError(f"{path} is gzipped, and holds no IDX array. Unpack it. {_REMEDY}")
        raise ValueError("it has no IDX header")
    shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[code])
    if not zipped:
        file.seek(min(math.prod(shape) * dtype.itemsize, path.stat().st_size), os.SEEK_CUR)
        _note_rest(file, notes)
        return lambda: np.memmap(file, dtype, "r", 4 + 4 * rank, shape)
    left = _check_unpacked(path, math.prod(shape) * dtype.itemsize)
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with file:
        while left and (block := file.read(min(left, 2**20))):
            left -= copy.write(block)
        _note_rest(file, notes)
    copy.flush()
    return lambda: np.memmap(copy, dtype, "r", 0, shape)


def _check_unpacked(path: Path, size: int) -> int:
    if size > MOST_UNPACKED_BYTES:
        raise AlmaError(
            f"{path} unpacks to {size / 2**30:,.0f} GiB, over the limit of "
            f"{MOST_UNPACKED_BYTES // 2**30} GiB. Save it as a plain .npy, which is read in place."
        )
    return size

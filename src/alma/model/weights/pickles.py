"""Read `torch.save` files with PyTorch's safe reader, also where it alone would refuse them."""

import argparse
import io
import pickle
import pickletools
import re
import shutil
import struct
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import torch

from alma.errors import AlmaError, raise_if_out_of_memory

_PICKLES_IN_OLD_FORMAT = 5
_LONGEST_NAME = 256


class _Ignored:
    """Stands in for an object beside the weights. Making one runs none of its code."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _scalar(dtype: _Ignored, data: bytes) -> Any:
    kind = np.dtype(str(dtype.arguments[0])).newbyteorder(">" if dtype.state[1] == ">" else "<")
    return np.frombuffer(data, kind).item() if kind.kind in "biufc" else None


_HARMLESS: list[Any] = [
    argparse.Namespace,
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_Ignored, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    # A class of its own for each, since old Lightning files use some as keys of a dictionary.
    *(
        (type("Ignored", (_Ignored,), {}), name)
        for name in (
            "numpy.dtype",
            "numpy.ndarray",
            "pathlib.PosixPath",
            "pathlib.WindowsPath",
            "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
            "pytorch_lightning.callbacks.early_stopping.EarlyStopping",
        )
    ),
]


def read_pickled(path: Path, is_zip: bool) -> object:
    # Leaving safe_globals withdraws its entries, even those that the caller had allowed before.
    allowed_before = torch.serialization.get_safe_globals()
    harmless = [entry for entry in _HARMLESS if entry not in allowed_before]
    try:
        if is_zip:
            _refuse_programs(path)
        with torch.serialization.safe_globals(harmless), warnings.catch_warnings(action="ignore"):
            if _protocol(path, is_zip) < 3:
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
            with TemporaryFile() as copy:
                _rewrite(path, is_zip, copy)
                copy.seek(0)
                return torch.load(copy, map_location="cpu", weights_only=True)
    except AlmaError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise_if_out_of_memory(error)
        raise _unreadable(path, str(error), is_zip) from error


def _unreadable(path: Path, said: str, is_zip: bool) -> AlmaError:
    remedy = "Where you trust the file, save its state_dict alone and give that."
    if refused := re.search(r"GLOBAL (\S+)", said):
        return AlmaError(
            f"{path} holds a pickled {refused[1]}, and loading that could run code. {remedy}"
        )
    if (operand := re.search(r"Unsupported operand (\d+)", said)) and is_zip:
        step = next((op for op in pickletools.opcodes if ord(op.code) == int(operand[1])), None)
        if step is not None:
            return AlmaError(
                f"{path} uses {step.name}, of pickle protocol {step.proto}, which PyTorch's safe "
                f"reader does not know. {remedy}"
            )
    return AlmaError(
        f"{path} is truncated, damaged or not a file of weights. Copy it again, or save "
        "the model's state_dict with torch.save or safetensors."
    )


def _refuse_programs(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    for mark, kind, loading in (
        ("constants.pkl", "a TorchScript program", "torch.jit.load(path)"),
        ("archive_format", "an exported program", "torch.export.load(path)"),
    ):
        if mark in names:
            raise AlmaError(
                f"{path} is {kind}, and loading that runs its code. Where you trust it, "
                f"return {loading} from a function, and give file.py:factory."
            )


def _protocol(path: Path, is_zip: bool) -> int:
    with path.open("rb") as file:
        start = file.read(2)
        if is_zip:
            archive = zipfile.ZipFile(file)
            start = archive.open(next(filter(_is_pickle, archive.namelist()))).read(2)
    return start[1] if start[:1] == pickle.PROTO else 0


def _is_pickle(name: str) -> bool:
    return name.partition("/")[2] == "data.pkl"


def _rewrite(path: Path, is_zip: bool, copy: IO[bytes]) -> None:
    """Copy a file with its pickles in protocol 2, which is all that the safe reader knows."""
    if not is_zip:
        with path.open("rb") as file:
            copy.writelines(_in_protocol_2(file) for _ in range(_PICKLES_IN_OLD_FORMAT))
            shutil.copyfileobj(file, copy)
        return
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            if _is_pickle(name):
                new.writestr(name, _in_protocol_2(io.BytesIO(old.read(name))))
            else:
                with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


def _in_protocol_2(file: IO[bytes]) -> bytes:
    # A short string is written out at each use, so that the last two steps always name a class.
    steps: list[bytes | str] = [pickle.PROTO + b"\x02"]
    names: dict[int, str] = {}
    remembered = 0
    for name, argument, raw in _steps(file):
        if name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            if isinstance(steps[-1], str):
                names[remembered] = steps[-1]
            else:
                steps.append(pickle.LONG_BINPUT + struct.pack("<I", remembered))
            remembered += 1
        elif name in ("BINGET", "LONG_BINGET"):
            steps.append(names.get(argument, raw))
        elif name in ("SHORT_BINUNICODE", "BINUNICODE"):
            steps.append(argument if len(argument) <= _LONGEST_NAME else _text(argument))
        elif name in ("SHORT_BINBYTES", "BINBYTES"):
            arguments = _text(argument.decode("latin1")) + _text("latin1") + pickle.TUPLE2
            steps.append(pickle.GLOBAL + b"_codecs\nencode\n" + arguments + pickle.REDUCE)
        elif name == "STACK_GLOBAL":
            steps[-2:] = [pickle.GLOBAL + "{!s}\n{!s}\n".format(*steps[-2:]).encode()]
        elif name not in ("PROTO", "FRAME"):
            steps.append(raw)
    return b"".join(_text(step) if isinstance(step, str) else step for step in steps)


def _steps(file: IO[bytes]) -> Iterator[tuple[str, Any, bytes]]:
    """Yield each instruction of one pickle, without carrying any out."""
    for opcode, argument, start in pickletools.genops(file):
        length = file.tell() - (start or 0)
        file.seek(start or 0)
        yield opcode.name, argument, file.read(length)


def _text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded

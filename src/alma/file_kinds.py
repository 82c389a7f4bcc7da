"""Name the kind of a file by its content, so that a valid file is never called damaged."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import filetype

from alma.errors import AlmaError


class FileKind(NamedTuple):
    key: str
    words: str


# What this field's files begin with. The library knows those of pictures, sounds and documents.
_BEGINNINGS = {
    rb"\x89HDF": FileKind("h5", "an HDF5 file, as of Keras or h5py"),
    rb"CDF[\x01\x02\x05]": FileKind("nc", "a NetCDF file"),
    rb"MATLAB \d": FileKind("mat", "a MATLAB file"),
    rb"....TFL3": FileKind("tflite", "a TFLite model"),
    rb"GGUF": FileKind("gguf", "a GGUF model"),
    rb"\x08[\x03-\x10][\x12\x3a]": FileKind("onnx", "an ONNX model"),
    rb"\x93NUMPY": FileKind("npy", "a NumPy array"),
    rb"PAR1": FileKind("parquet", "a Parquet table"),
    rb"ARROW1": FileKind("arrow", "a Feather table"),
    rb"\x80[\x02-\x05].{0,9}\x8a\nl\xfc\x9cF": FileKind("pt", "a PyTorch file"),
    rb"\x80[\x02-\x05].{16}": FileKind(
        "pkl", "a Python pickle, as of scikit-learn, PyOD or joblib"
    ),
    rb".{4}\0{4}\{": FileKind("safetensors", "a safetensors file"),
}
_TEXTS = {
    rb"\s*<(\?xml|svg|!DOCTYPE|html)": FileKind("xml", "an XML, SVG or HTML file"),
    rb'\s*(\{|\[\s*\{)\s*"': FileKind("json", "a JSON file"),
    rb"%PDF": FileKind("pdf", "a PDF file"),
    rb".": FileKind("text", "a text file"),
}
_BINARY = rb"[\0-\x06\x0e-\x19]"
"""Without such a byte, a header like BMI,PAR1 is not taken for the mark of a format."""
_ARCHIVES = {
    r"(^|/)data\.pkl$": FileKind("pt", "a PyTorch file"),
    r"^model\.weights\.h5$": FileKind("keras", "a Keras model"),
    r"\.npy$": FileKind("npz", "a NumPy archive"),
}


def kind_of(path: Path) -> FileKind | None:
    try:
        with path.open("rb") as file:
            start = file.read(8192)
        names = zipfile.ZipFile(path).namelist() if start.startswith(b"PK") else []
    except zipfile.BadZipFile:
        names = []
    except OSError:
        return None
    for pattern, kind in _ARCHIVES.items():
        if any(re.search(pattern, name) for name in names):
            return kind
    for beginning, kind in (_BEGINNINGS if re.search(_BINARY, start) else _TEXTS).items():
        if re.match(beginning, start, re.DOTALL):
            return kind
    known = filetype.guess(start) if start else None
    return known and FileKind(known.extension, f"a .{known.extension} file ({known.mime})")


def require_kind(path: Path, keys: Collection[str], remedy: str) -> None:
    """Refuse a file that is of some known kind other than these."""
    kind = kind_of(path)
    if kind is not None and kind.key not in keys:
        raise AlmaError(f"{path} is {kind.words}, which alma does not read here. {remedy}")

"""Tell what kind of data the user gave."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from alma.data.array_files import map_array_file
from alma.data.arrays import open_array
from alma.data.datasets import open_dataset
from alma.data.pictures import SUFFIXES, list_pictures, open_pictures
from alma.data.samples import Reading, Samples
from alma.data.sheets import is_table
from alma.data.tables import open_table
from alma.errors import AlmaError
from alma.progress import Progress, silent

_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_NAMED = {
    "fashion-mnist": _FASHION_MNIST / "train-images-idx3-ubyte.gz",
    "fashion-mnist:test": _FASHION_MNIST / "t10k-images-idx3-ubyte.gz",
}


def open_samples(source: Any, reading: Reading, progress: Progress = silent) -> Samples:
    if isinstance(source, Samples):
        return source
    if is_table(source):
        return open_table(source, reading)
    reading.refuse("data that is not CSV, TSV, Parquet or a DataFrame", "columns", "window")
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fspath(source), reading, progress)
    if isinstance(source, Tensor | np.ndarray):
        return open_array("The data", lambda: source, reading)
    return open_dataset(source, reading)


def _open_path(text: str, reading: Reading, progress: Progress) -> Samples:
    path, key = Path(text).expanduser(), None
    if not path.exists() and text in _NAMED:
        path = _NAMED[text]
        if not path.exists():
            raise AlmaError(
                "Fashion-MNIST is not installed. Run `apt-get install dataset-fashion-mnist`, "
                "or give the path of its IDX file."
            )
    elif not path.exists() and ".npz:" in text:
        name, _, key = text.rpartition(":")
        path = Path(name).expanduser()
    if not path.exists():
        raise AlmaError(
            f"{text} does not exist. Give a picture, a folder, or an .npy, .npz or IDX file."
        )
    if path.is_dir():
        return open_pictures(list_pictures(path), path, reading, progress)
    if path.suffix.lower() in SUFFIXES:
        return open_pictures([path], path.parent, reading, progress)
    rows = open_array(str(path), map_array_file(path, key), reading, lambda i: f"{path.name}[{i}]")
    return replace(rows, files=[path])

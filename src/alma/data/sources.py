"""Tell what kind of data the user gave."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from alma.data.array.array_files import map_array_file
from alma.data.array.arrays import open_array
from alma.data.array.datasets import open_dataset
from alma.data.data_options import DataOptions
from alma.data.folders import PICTURES, SOUNDS, count_by_suffix, list_folder
from alma.data.image import pictures
from alma.data.samples import Samples
from alma.data.sound import clips
from alma.data.table.scan import open_table
from alma.data.table.table_sources import is_table
from alma.errors import AlmaError
from alma.notes import Caution, Note
from alma.progress import Progress, silent
from alma.text import listed

_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_NAMED = {
    "fashion-mnist": _FASHION_MNIST / "train-images-idx3-ubyte.gz",
    "fashion-mnist:test": _FASHION_MNIST / "t10k-images-idx3-ubyte.gz",
}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def open_samples(source: Any, reading: DataOptions, progress: Progress = silent) -> Samples:
    if isinstance(source, Samples):
        return source
    if is_table(source):
        return open_table(source, reading)
    reading.refuse("data that is not a table", "columns", "window", "stride", "group", "decimal")
    if is_path(source):
        return _open_path(os.fspath(source), reading, progress)
    if isinstance(source, Tensor | np.ndarray):
        return open_array("The data", lambda: source, reading)
    return open_dataset(source, reading)


def _open_path(text: str, reading: DataOptions, progress: Progress) -> Samples:
    path, key = Path(text).expanduser(), None
    if not path.exists() and text in _NAMED:
        path = _NAMED[text]
        if not path.exists():
            raise AlmaError(
                "Fashion-MNIST is not installed. Run `apt-get install dataset-fashion-mnist`, "
                "or give the path of its IDX file."
            )
    elif not path.exists() and (".npz:" in text or ".safetensors:" in text):
        name, _, key = text.rpartition(":")
        path = Path(name).expanduser()
    if not path.exists():
        raise AlmaError(
            f"{text} does not exist. Give a picture, a sound, a folder of them, a table, "
            "or an .npy, .npz, .safetensors or IDX file."
        )
    if path.is_dir():
        return _open_folder(path, reading, progress)
    if path.suffix.lower() in PICTURES:
        return pictures.open_pictures([path], path.parent, reading, progress)
    if path.suffix.lower() in SOUNDS:
        return clips.open_sounds([path], path.parent, reading, progress)
    mapped, notes = map_array_file(path, key)
    rows = open_array(str(path), mapped, reading, lambda index: f"{path.name}[{index}]")
    return replace(rows, files=[path], notes=(*rows.notes, *notes))


def _open_folder(folder: Path, reading: DataOptions, progress: Progress) -> Samples:
    files, passed_over = list_folder(folder)
    seen = [path for path in files if path.suffix.lower() in PICTURES]
    heard = [path for path in files if path.suffix.lower() in SOUNDS]
    if not (seen or heard):
        skipped = [name for note in passed_over for name in note.names]
        held = f"Its files: {listed(count_by_suffix(files))}. Passed over: {listed(skipped, 12)}."
        raise AlmaError(
            f"{folder} holds no readable picture or sound. {held} Name a folder of PNG, JPEG, WAV, "
            "FLAC or Parquet files, or the file of a table or an array."
        )
    # An album has its cover, and a model of sounds says what it is by its rate or its raw range.
    if heard and (
        not seen or reading.sample_rate or (not reading.bounded and len(heard) > len(seen))
    ):
        samples = clips.open_sounds(heard, folder, reading, progress)
    else:
        samples = pictures.open_pictures(seen, folder, reading, progress)
    others = Note(Caution.OTHER_FILES).about(
        count_by_suffix(sorted(set(files) - set(samples.files)))
    )
    return replace(samples, notes=(*samples.notes, *others, *passed_over))

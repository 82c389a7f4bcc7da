"""Read a model file of a framework other than PyTorch, by its contents or else by its name."""

from pathlib import Path

from alma.deployed.keras import read_keras
from alma.deployed.onnx import read_onnx
from alma.deployed.tflite import read_tflite
from alma.errors import AlmaError
from alma.file_kinds import kind_of
from alma.model import Autoencoder

_BY_SUFFIX = {".hdf5": "h5", ".joblib": "pkl", ".pickle": "pkl"}


def read_deployed(path: Path) -> Autoencoder | None:
    """Return None for any other kind of file."""
    found, suffix = kind_of(path), path.suffix.lower()
    if found and found.key in ("pt", "safetensors", "npz"):
        return None
    kinds = [found.key] if found else []
    # A file that is damaged from its first byte should get its own reader's message.
    kinds.append(_BY_SUFFIX.get(suffix, suffix[1:]))
    for kind in kinds:
        if kind == "onnx":
            return read_onnx(path)
        if kind == "tflite":
            return read_tflite(path)
        if kind in ("keras", "h5"):
            return read_keras(path)
        if kind == "pkl":
            raise _as_a_pickle(path)
    return None


def _as_a_pickle(path: Path) -> AlmaError:
    return AlmaError(
        f"{path} is a Python pickle, as of scikit-learn, PyOD or joblib. Opening one runs code, so "
        "alma never does. If you trust it, write this as detector.py, and give detector.py:make "
        f"as the model:\n  import joblib\n  def make(): return joblib.load({str(path)!r})"
    )

"""Read a .keras or .h5 file, with the meaning that it had in the Keras that saved it."""

import math
import zipfile
import zlib
from pathlib import Path

import torch

from alma.deployed.declared import require_size
from alma.deployed.keras.backend import keras_on_torch
from alma.deployed.keras.building import Builder, Built
from alma.deployed.keras.containers import Saved, opened
from alma.deployed.keras.live import from_keras
from alma.deployed.keras.refusals import Damaged, Unreadable, damaged, unreadable
from alma.deployed.keras.weights import paired
from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.model import Autoencoder
from alma.model.restore import private_randomness

_OF_BAD_BYTES = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_OF_A_BAD_CONFIG = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError)


def read_keras(path: Path) -> Autoencoder:
    try:
        # Keras draws its layers' seeds from Python's generator.
        with opened(path) as saved, private_randomness(torch.device("cpu")):
            return _read(path, saved)
    except AlmaError:
        raise
    except Damaged as cause:
        raise damaged(path, cause) from cause
    except (*_OF_BAD_BYTES, *_OF_A_BAD_CONFIG) as error:
        raise_if_out_of_memory(error)
        raise damaged(path, first_line(error)) from error


def _read(path: Path, saved: Saved) -> Autoencoder:
    keras = keras_on_torch()
    builder = Builder(saved)
    try:
        if saved.origin.version < (2, 0):
            raise Unreadable("it is of Keras 1")
        # First without memory, since a small file may declare layers of any size.
        with keras.device("meta"):
            outline = builder.model()
    except Unreadable as cause:
        raise unreadable(path, cause, saved.origin.version < (3, 0)) from cause
    require_size(path, _bytes_needed(outline))
    paired(outline, saved)
    with keras.device("cpu"), torch.inference_mode(False):
        model = builder.model()
        for variable, array in paired(model, saved):
            variable.assign(array[()].astype(variable.dtype))
        for part in model.walk():
            if part.kind == "Normalization":
                part.layer.finalize_state()
    notes = [f"The file is read with the meaning that Keras {saved.origin} gave it."]
    if others := sorted(builder.precisions - {"float32"}):
        notes.append(f"It was saved to compute in {' and '.join(others)}, and is run in float32.")
    return from_keras(model.layer, *notes)


def _bytes_needed(model: Built) -> int:
    """Count the weights, and the largest tensor of a pass of one input."""
    outputs = [getattr(part.layer, "output", []) for part in model.walk()]
    tensors = keras_on_torch().tree.flatten([model.layer.inputs, outputs])
    largest = max(math.prod(side or 1 for side in tensor.shape) for tensor in tensors)
    return 4 * (largest + sum(math.prod(weight.shape) for weight in model.layer.weights))

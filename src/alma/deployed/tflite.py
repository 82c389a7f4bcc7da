"""A TFLite file, run by its own interpreter. It gives no gradient."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from alma.deployed.declared import require_size, wrapped
from alma.deployed.extras import framework
from alma.errors import AlmaError, first_line
from alma.model import Autoencoder
from alma.model.served import Closed


def read_tflite(path: Path) -> Autoencoder:
    require_size(path, path.stat().st_size)
    contents = path.read_bytes()
    function = _Interpreter(path, contents)
    module = Closed(function, hashlib.sha256(contents).digest())
    note = "It is a TFLite model, and is scored by the TFLite interpreter."
    return wrapped(module, function.shape[1:], note)


class _Interpreter:
    """Takes and returns floats, through the file's own scales, in batches of the file's size."""

    def __init__(self, path: Path, contents: bytes) -> None:
        litert = framework("ai_edge_litert.interpreter", "tflite")
        try:
            self._interpreter = litert.Interpreter(model_content=contents, num_threads=1)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise AlmaError(
                f"The TFLite interpreter cannot open {path} ({first_line(error)}). If the file is "
                "truncated, copy it again. If it has custom operators, give a function that calls "
                "your own interpreter: alma.Autoencoder(function)."
            ) from error
        inputs = self._interpreter.get_input_details()
        if len(inputs) != 1:
            raise AlmaError(
                f"{path} takes {len(inputs)} inputs, and alma changes one. Give a function of that "
                "one, which fills in the others: alma.Autoencoder(function)."
            )
        self._input, self._outputs = inputs[0], self._interpreter.get_output_details()
        self.shape: list[int] = self._input["shape"].tolist()

    def __call__(self, inputs: np.ndarray) -> Any:
        size, *shape = self.shape
        if list(inputs.shape[1:]) != shape:
            raise ValueError(f"It takes inputs of shape {tuple(shape)}")
        count = len(inputs)
        rows = np.arange(-(-count // size) * size).clip(max=count - 1)
        batches = _quantised(inputs[rows], self._input).reshape(-1, size, *shape)
        columns = zip(*map(self._invoke, batches), strict=True)
        outputs = {
            details["name"]: _dequantised(np.concatenate(column)[:count], details)
            for details, column in zip(self._outputs, columns, strict=True)
        }
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _invoke(self, batch: np.ndarray) -> list[np.ndarray]:
        # A recurrent layer would otherwise begin where the last input left it.
        self._interpreter.reset_all_variables()
        self._interpreter.set_tensor(self._input["index"], batch)
        self._interpreter.invoke()
        found = (self._interpreter.get_tensor(details["index"]) for details in self._outputs)
        return [np.atleast_1d(output) for output in found]


def _quantised(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    kind, (scale, zero) = details["dtype"], details["quantization"]
    if not np.issubdtype(kind, np.integer):
        return values.astype(kind)
    limits = np.iinfo(kind)
    return (np.round(values / (scale or 1)) + zero).clip(limits.min, limits.max).astype(kind)


def _dequantised(values: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    scale, zero = details["quantization"]
    return (values.astype(np.float32) - zero) * (scale or 1)

"""ONNX files: scored by ONNX Runtime, and searched on a PyTorch form of their graph."""

from pathlib import Path

from alma.deployed.extras import framework
from alma.model import Autoencoder


def read_onnx(path: Path) -> Autoencoder:
    framework("onnx", "onnx")
    framework("onnxruntime", "onnx")
    # The other files of this package import those two as they load.
    from alma.deployed.onnx.reading import read

    return read(path)

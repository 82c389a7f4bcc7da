"""Open an ONNX file with its external weights, or refuse it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, inliner, numpy_helper

from alma.deployed.declared import require_size
from alma.deployed.onnx.external_data import load_external_data
from alma.deployed.onnx.protos import all_tensors
from alma.deployed.onnx.sizes import require_room_for_values
from alma.errors import AlmaError


@dataclass(frozen=True)
class ModelFile:
    model: ModelProto
    digest: bytes
    """Of the graph and all its weights."""
    external: list[Path]


def open_model(path: Path) -> ModelFile:
    require_size(path, path.stat().st_size)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise damaged(path, "it cannot be parsed") from error
    # The opsets come last, so a file that is cut between two fields lacks them.
    if not model.graph.output or not model.opset_import:
        raise damaged(path, "its graph is not whole")
    if model.functions:
        model = _inlined(model)
    require_room_for_values(model)
    external = load_external_data(model, path)
    for tensor in all_tensors(model):
        if not _holds_its_values(tensor):
            shape = tuple(tensor.dims)
            raise damaged(path, f"{tensor.name!r} lacks the values for its shape, {shape}")
    return ModelFile(model, hashlib.sha256(model.SerializeToString()).digest(), external)


def damaged(path: Path, cause: str) -> AlmaError:
    return AlmaError(
        f"{path} is not a complete ONNX model: {cause}. Copy it again, or export it again. "
        "If it is from Git LFS, run: git lfs pull"
    )


def _inlined(model: ModelProto) -> ModelProto:
    """Write out the file's own functions. Any that remain count as unknown operators."""
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError):
        return model


def _holds_its_values(tensor: TensorProto) -> bool:
    """It allocates no more than the file holds, whatever shape is declared."""
    if min(tensor.dims, default=0) < 0:
        return False
    try:
        numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        return False
    return True

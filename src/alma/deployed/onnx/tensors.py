"""ONNX's tensors and types, as the PyTorch form holds them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper
from torch import Tensor

from alma.deployed.declared import MOST_BYTES

_TYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    # Gradients vanish in half precision, so the form computes in single.
    TensorProto.FLOAT16: torch.float32,
    TensorProto.BFLOAT16: torch.float32,
    TensorProto.INT4: torch.int8,
    TensorProto.UINT4: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT16: torch.int16,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT32: torch.int32,
    TensorProto.UINT32: torch.int64,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT64: torch.int64,
}


class Unsupported(Exception):
    """A graph does something that the PyTorch form does not. The message completes "it has …"."""


class TooLarge(Exception):
    """A graph asks for a tensor that no model of a readable size has."""


def require_room(shape: Sequence[int]) -> None:
    if 4 * math.prod(shape) > MOST_BYTES:
        raise TooLarge(f"a tensor of shape {tuple(shape)}")


def torch_type(code: int) -> torch.dtype:
    if code not in _TYPES:
        raise Unsupported(f"values of type {TensorProto.DataType.Name(code).lower()}")
    return _TYPES[code]


def from_array(array: np.ndarray) -> Tensor:
    kind = torch_type(helper.np_dtype_to_tensor_dtype(array.dtype))
    return torch.from_numpy(array.astype(str(kind).removeprefix("torch.")))


def from_proto(tensor: TensorProto | SparseTensorProto) -> Tensor:
    if isinstance(tensor, TensorProto):
        torch_type(tensor.data_type)
        return from_array(numpy_helper.to_array(tensor))
    require_room(tensor.dims)
    values = from_proto(tensor.values)
    places = from_proto(tensor.indices)
    dense = values.new_zeros(tuple(tensor.dims))
    if places.ndim == 1:
        dense.view(-1)[places] = values
    else:
        dense[tuple(places.T)] = values
    return dense

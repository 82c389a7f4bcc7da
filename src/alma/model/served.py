"""Models that other code serves, such as ONNX Runtime. Only that code gives a reported figure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.model.nested import map_tensors


class Checked(NamedTuple):
    """The module to audit, once its PyTorch form has been compared with what is served."""

    module: "Served"
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Served(nn.Module):
    """`served` is the model as it is deployed, and `forward` a form of it with a gradient.

    Both take a batch of any size, and return the same structure.
    """

    is_exact = True
    """Whether the two agree to float32's rounding. If not, a search judges by `served`."""

    def served(self, inputs: Tensor) -> Any:
        raise NotImplementedError

    def checked(self, inputs: Tensor) -> Checked:
        """Compare the two on and around these inputs. This module stays as it is."""
        return Checked(self)


class Closed(Served):
    """A model that can only be asked: any function of a batch of NumPy arrays, or of tensors.

    `contents` are bytes that change when the model does, such as a digest of its file.
    """

    def __init__(self, function: Callable[[Any], Any], contents: bytes = b"") -> None:
        super().__init__()
        self.function = function
        self.register_buffer("contents", torch.tensor(list(contents), dtype=torch.uint8))
        self._takes_tensors = False

    def forward(self, inputs: Tensor) -> Any:
        return self.served(inputs)

    @torch.no_grad()
    def served(self, inputs: Tensor) -> Any:
        returned = _as_tensors(self._called(inputs.detach()))
        return map_tensors(lambda tensor: tensor.to(inputs), returned)

    def _called(self, inputs: Tensor) -> Any:
        if self._takes_tensors:
            return self.function(inputs)
        try:
            return self.function(inputs.cpu().numpy().copy())
        except (TypeError, AttributeError) as on_an_array:
            try:
                returned = self.function(inputs)
            except Exception as on_a_tensor:
                raise_if_out_of_memory(on_a_tensor)
                raise AlmaError(
                    f"The function fails on a NumPy array ({first_line(on_an_array)}), and on a "
                    f"tensor ({first_line(on_a_tensor)}), of shape {tuple(inputs.shape)}. Make "
                    "it take one of them."
                ) from on_a_tensor
            self._takes_tensors = True
            return returned


def require_trainable(module: nn.Module) -> None:
    if isinstance(module, Served):
        raise AlmaError(
            "This model is served by other code than PyTorch's, which a defence cannot be put "
            "into. Defend the PyTorch module that it was made from, export that, and audit it."
        )


def _as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tensors(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_tensors, value))
    if isinstance(value, list) and len({np.shape(member) for member in value}) > 1:
        return tuple(map(_as_tensors, value))
    if isinstance(value, Tensor) or not (isinstance(value, list) or hasattr(value, "__array__")):
        return value
    return torch.tensor(np.ascontiguousarray(value))

"""One node of a graph, as a module."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from alma.deployed.onnx.tensors import Unsupported


class Node(nn.Module):
    """Holds a node's constants. It is called with its other inputs, in their order.

    `given` has an entry for each input: a constant, None if left out, or else the value's name.
    `kept` says of each output whether it is returned.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        given: Sequence[Tensor | str | None],
        attributes: Mapping[str, Any],
        kept: Sequence[bool],
        opset: int,
    ) -> None:
        super().__init__()
        self.function = function
        self.kept = [place for place, is_kept in enumerate(kept) if is_kept]
        signature = inspect.signature(function)
        self.settings = _settings(signature, attributes, opset, len(kept))
        try:
            signature.bind(*given, **self.settings)
        except TypeError as error:
            raise Unsupported(f"a use of it that alma does not know ({error})") from error
        self._as_tensor = _takes_tensors(signature, len(given))
        self._varying = [place for place, value in enumerate(given) if isinstance(value, str)]
        self._stored: dict[int, str] = {}
        self.plain: list[Any] = [None] * len(given)
        """The constant inputs that are plain numbers, in their places."""
        for place, value in enumerate(given):
            if isinstance(value, Tensor):
                self.keep(place, value)
        for name, value in self.settings.items():
            if isinstance(value, nn.Module):
                self.add_module(name, value)

    def keep(self, place: int, value: Tensor) -> None:
        """Make `value` the constant input at this place."""
        if not self._as_tensor[place]:
            self.plain[place] = value.tolist()
            return
        self._stored[place] = name = f"input_{place}"
        if hasattr(self, name):
            delattr(self, name)
        if isinstance(value, nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, value)

    def forward(self, *inputs: Tensor | np.ndarray, device: torch.device | None = None) -> Any:
        """An array is a result of shape arithmetic. As a tensor, it goes to `device`."""
        arguments = list(self.plain)
        for place, name in self._stored.items():
            arguments[place] = getattr(self, name)
        for place, value in zip(self._varying, inputs, strict=True):
            if not self._as_tensor[place]:
                arguments[place] = value.tolist()
            elif isinstance(value, np.ndarray):
                arguments[place] = torch.tensor(value, device=device)
            else:
                arguments[place] = value
        returned = self.function(*arguments, **self.settings)
        outputs = as_tuple(returned)
        if self.kept[-1] >= len(outputs):
            raise Unsupported(f"an output that alma does not compute (number {self.kept[-1] + 1})")
        if len(self.kept) == 1:
            return outputs[self.kept[0]]
        return tuple(outputs[place] for place in self.kept)


@cache
def node_class(operator: str) -> type[Node]:
    """Reports name a layer's class, and the operator says more than "Node" does."""
    return type(operator, (Node,), {})


def as_tuple(returned: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if isinstance(returned, Tensor):
        return (returned,)
    return returned


def _settings(
    signature: inspect.Signature, attributes: Mapping[str, Any], opset: int, outputs: int
) -> dict[str, Any]:
    context = {"opset": opset, "outputs": outputs}
    settings = {name: value for name, value in context.items() if name in signature.parameters}
    for name, value in attributes.items():
        settings[re.sub("(?=[A-Z])", "_", name).lower()] = value
    return settings


def _takes_tensors(signature: inspect.Signature, count: int) -> list[bool]:
    found: list[bool] = []
    for parameter in signature.parameters.values():
        is_tensor = Tensor in (parameter.annotation, *get_args(parameter.annotation))
        found += [is_tensor] * (count if parameter.kind is parameter.VAR_POSITIONAL else 1)
    return found[:count]

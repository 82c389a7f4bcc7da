"""A Keras model as a PyTorch module, with one submodule for each layer, under its Keras name."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from torch import Tensor, nn

from alma.deployed.keras.backend import keras_on_torch


@dataclass(frozen=True)
class _Source:
    """A Keras layer and its variables by name. A pass changes neither, so copies share them."""

    layer: Any
    variables: dict[str, Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class KerasLayer(nn.Module):
    """Holds one layer's weights, and is called in its place, so that hooks see it.

    `taken` are the ids of the layers and variables that other submodules already stand for.
    """

    def __init__(self, layer: Any, taken: set[int]) -> None:
        super().__init__()
        self.source = _Source(layer, {})
        taken.add(id(layer))
        for part in layer.layers if isinstance(layer, keras_on_torch().Model) else ():
            if id(part) not in taken and type(part).__name__ != "InputLayer":
                self.add_module(
                    self._free_name(part.name), _named(type(part).__name__)(part, taken)
                )
        for variable in layer.weights:
            if id(variable) not in taken:
                taken.add(id(variable))
                self._hold(variable)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.source.layer
        return type(layer).forward(layer, *args, **kwargs)

    def _hold(self, variable: Any) -> None:
        name, value = self._free_name(variable.name), variable.value.detach()
        self.source.variables[name] = variable
        if name.startswith("moving_") or not value.is_floating_point():
            self.register_buffer(name, value)
        else:
            self.register_parameter(name, nn.Parameter(value, variable.trainable))

    def _free_name(self, name: str) -> str:
        name = re.sub(r"[.#]", "_", name)
        while hasattr(self, name):
            name += "_"
        return name


@cache
def _named(kind: str) -> type[KerasLayer]:
    """Reports give a layer's kind by the name of its class."""
    return type(kind, (KerasLayer,), {"__module__": __name__})


class KerasModel(KerasLayer):
    """Keras runs the model in inference mode, and reads the weights from this module.

    What a pass would change, such as a seed or a recurrent state, is dropped when it ends.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model, set())

    def forward(self, inputs: Tensor) -> Any:
        keras = keras_on_torch()
        with ExitStack() as scopes:
            scopes.enter_context(keras.device(str(inputs.device)))
            scopes.enter_context(keras.StatelessScope(list(self._weights())))
            for module in self._layers()[1:]:
                attributes = vars(module.source.layer)
                attributes["forward"] = module.__call__
                scopes.callback(attributes.pop, "forward")
            return self.source.layer(inputs, training=False)

    def _layers(self) -> list[KerasLayer]:
        return [module for module in self.modules() if isinstance(module, KerasLayer)]

    def _weights(self) -> Iterator[tuple[Any, Tensor]]:
        for module in self._layers():
            for name, variable in module.source.variables.items():
                yield variable, getattr(module, name)

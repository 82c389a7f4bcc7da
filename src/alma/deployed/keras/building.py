"""Build a model from a saved config. Keras's own loader, which imports by name, never sees it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from alma.deployed.keras.activations import activation, hard_sigmoid_of_keras_2
from alma.deployed.keras.backend import keras_on_torch
from alma.deployed.keras.calls import Call
from alma.deployed.keras.containers import Saved
from alma.deployed.keras.input_shapes import MODELS, declared_shape, first_layer, sequential_shape
from alma.deployed.keras.layer_settings import KNOWN, ONLY_IN_TRAINING, precision, settings
from alma.deployed.keras.operations import is_operation, operation
from alma.deployed.keras.refusals import Unreadable
from alma.deployed.keras.values import as_mapping, is_of_keras, plain
from alma.deployed.keras.wiring import Step, call_layer, call_operation, connected, name_of
from alma.errors import first_line, raise_if_out_of_memory

_NESTED = ("layer", "backward_layer", "cell")
_ACTIVATION_LAYERS = ("ELU", "LeakyReLU", "ReLU", "Softmax", "ThresholdedReLU")


@dataclass(frozen=True)
class Built:
    """A layer, with what its config says about where its weights are stored."""

    layer: Any
    kind: str
    name: str
    is_frozen: bool = False
    parts: tuple["Built", ...] = ()
    """A model's layers in the saved order, or the layer inside a TimeDistributed."""

    def walk(self) -> Iterator["Built"]:
        yield self
        for part in self.parts:
            yield from part.walk()


class _Named(Unreadable):
    """Already says which layer it is about."""


class Builder:
    def __init__(self, saved: Saved) -> None:
        self._keras = keras_on_torch()
        self._saved = saved
        self._origin = saved.origin
        self.precisions: set[str] = set()
        """The types of numbers that the file names. All layers are built in float32."""

    def model(self) -> Built:
        entry = self._saved.config
        if entry["class_name"] not in MODELS or not is_of_keras(entry):
            raise Unreadable(f"the model is of the custom class {entry['class_name']!r}")
        # Bidirectional copies its layer by way of a config.
        with self._keras.saving.custom_object_scope(
            {hard_sigmoid_of_keras_2.__name__: hard_sigmoid_of_keras_2}
        ):
            if entry["class_name"] == "Sequential":
                first = first_layer(entry)
                with _about(first):
                    start = self._input(sequential_shape(self._saved), first["config"])
                return self._sequential(entry, start)
            return self._functional(entry)

    def _part(self, entry: dict[str, Any]) -> Built:
        kind = entry["class_name"]
        if kind == "Sequential" and is_of_keras(entry):
            return self._sequential(entry)
        if kind in MODELS and is_of_keras(entry):
            return self._functional(entry)
        with _about(entry):
            return self._layer(entry)

    def _sequential(self, entry: dict[str, Any], start: Any = None) -> Built:
        config = as_mapping(entry["config"])
        name = entry.get("name") or config.get("name") or "sequential"
        entries = [each for each in config["layers"] if each["class_name"] != "InputLayer"]
        parts = tuple(map(self._part, entries))
        if start is None:
            layer = self._keras.Sequential([part.layer for part in parts], name=_legal(name))
            return Built(layer, "Sequential", name, parts=parts)
        end = start
        for each, part in zip(entries, parts, strict=True):
            with _about(each):
                end = part.layer(end)
        return Built(
            self._keras.Model(start, end, name=_legal(name)), "Sequential", name, parts=parts
        )

    def _functional(self, entry: dict[str, Any]) -> Built:
        inputs, parts, steps = {}, [], dict[str, Step]()
        for each in entry["config"]["layers"]:
            name = name_of(each)
            if each["class_name"] == "InputLayer":
                with _about(each):
                    inputs[name] = self._input(declared_shape(each["config"]), each["config"])
            elif is_operation(each, self._origin):
                steps[name] = partial(_operate, each, [])
            else:
                parts.append(self._part(each))
                steps[name] = partial(_apply, each, parts[-1].layer)
        layer = connected(entry["config"], inputs, steps)
        return Built(layer, entry["class_name"], name_of(entry), parts=tuple(parts))

    def _input(self, shape: Any, config: dict[str, Any]) -> Any:
        self.precisions.add(precision(config))
        return self._keras.Input(tuple(shape[1:]), dtype="float32")

    def _layer(self, entry: dict[str, Any]) -> Built:
        kind, config = entry["class_name"], entry["config"]
        name = config.get("name") or kind
        if kind == "Lambda":
            raise Unreadable("it is Python code")
        if is_of_keras(entry) and ONLY_IN_TRAINING.fullmatch(kind):
            return Built(
                self._keras.layers.Identity(name=_legal(name), dtype="float32"), kind, name
            )
        if kind not in KNOWN or not is_of_keras(entry):
            raise Unreadable("it is a custom layer, or one that alma does not know")
        self.precisions.add(precision(config))
        keywords = settings(kind, config, self._origin)
        keywords |= {"name": _legal(name), "dtype": "float32"}
        inner = {key: self._part(keywords[key]) for key in _NESTED if keywords.get(key)}
        for key, value in keywords.items():
            keywords[key] = inner[key].layer if key in inner else self._value(key, value)
        make = getattr(self._keras.layers, "ReLU" if kind == "ThresholdedReLU" else kind)
        # The weights are about to be loaded, and some initialisers are slow.
        starts = [key for key in inspect.signature(make).parameters if key.endswith("initializer")]
        layer = make(**keywords, **dict.fromkeys(starts, "zeros"))
        if self._origin.version < (3, 0):
            _pass_masks_on(layer)
        parts = tuple(inner.values()) if kind == "TimeDistributed" else ()
        return Built(layer, kind, name, not config.get("trainable", True), parts)

    def _value(self, key: str, value: Any) -> Any:
        if not key.endswith("activation"):
            return plain(value)
        if isinstance(value, dict) and value.get("class_name") in _ACTIVATION_LAYERS:
            return self._layer(value).layer
        return activation(value, self._origin)


def _pass_masks_on(layer: Any) -> None:
    """As in Keras 2. In Keras 3.16 these drop the mask, so later layers would read the padding."""
    layers = keras_on_torch().layers
    if isinstance(layer, layers.RNN | layers.Bidirectional | layers.TimeDistributed):
        layer.supports_masking = True
    if isinstance(layer, layers.Bidirectional):
        _pass_masks_on(layer.forward_layer)
        _pass_masks_on(layer.backward_layer)


def _apply(entry: dict[str, Any], layer: Any, call: Call) -> Any:
    with _about(entry):
        return call_layer(layer, call)


def _operate(entry: dict[str, Any], earlier: list[Call], call: Call) -> Any:
    name = _legal(name_of(entry)) + "_again" * len(earlier)
    earlier.append(call)
    with _about(entry):
        return call_operation(operation(entry), name, call)


@contextmanager
def _about(entry: dict[str, Any]) -> Iterator[None]:
    """Name the layer in whatever goes wrong with it."""
    name = entry.get("name") or as_mapping(entry["config"]).get("name")
    which = f"of the layer {name!r} ({entry['class_name']})"
    try:
        yield
    except _Named:
        raise
    except Unreadable as cause:
        raise _Named(f"{which}: {cause}") from cause
    except (ValueError, TypeError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise _Named(f"{which}: Keras 3 does not take it ({first_line(error)})") from error


def _legal(name: str) -> str:
    return name.replace("/", "_")

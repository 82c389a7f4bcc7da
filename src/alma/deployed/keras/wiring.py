"""Connect the layers of a functional model as its config says."""

from collections.abc import Callable
from typing import Any

from alma.deployed.keras.backend import keras_on_torch
from alma.deployed.keras.calls import Call, Output, outputs_in, read_call, read_outputs, replaced
from alma.deployed.keras.refusals import Damaged, Unreadable

Step = Callable[[Call], Any]
"""Makes one call on symbolic tensors."""


def connected(config: dict[str, Any], inputs: dict[str, Any], steps: dict[str, Step]) -> Any:
    """Return the model. `inputs` are its symbolic inputs, and `steps` its layers, by name."""
    keras = keras_on_torch()
    starts, ends = read_outputs(config["input_layers"]), read_outputs(config["output_layers"])
    calls = {
        (name_of(entry), number): read_call(node)
        for entry in config["layers"]
        for number, node in enumerate(entry["inbound_nodes"])
    }
    first = _first_numbers([ends, *(call.sources() for call in calls.values())])
    tensors = {start: inputs[start.layer] for start in outputs_in(starts)}
    # A shared layer's second call may read a layer that is listed after it.
    while calls:
        waiting = len(calls)
        for (name, number), call in list(calls.items()):
            if all(source in tensors for source in call.sources()):
                del calls[name, number]
                returned = keras.tree.flatten(steps[name](call.given(tensors)))
                for index, tensor in enumerate(returned):
                    tensors[Output(name, first.get(name, 0) + number, index)] = tensor
        if len(calls) == waiting:
            raise Damaged(f"no layer gives the input of {next(iter(calls))[0]!r}")
    given = [tensors[start] for start in outputs_in(starts)]
    results = replaced(ends, tensors.__getitem__)
    return keras.Model(_alone(given), _alone(results), name=config.get("name"))


def name_of(entry: dict[str, Any]) -> str:
    return entry.get("name") or entry["config"]["name"]


def call_layer(layer: Any, call: Call) -> Any:
    args, kwargs = call.args, dict(call.kwargs)
    if kwargs.pop("training", None):
        raise Unreadable("it is called with training=True, also in inference")
    is_recurrent = hasattr(layer, "return_sequences")
    if is_recurrent and isinstance(args[0], list):  # Keras 2 lists the states after the input
        args, kwargs["initial_state"] = args[0][:1], args[0][1:]
    return layer(*args, **kwargs)


def call_operation(function: Callable[..., Any], name: str, saved: Call) -> Any:
    """Make the call a layer, so that it has a name in blame."""
    keras = keras_on_torch()
    leaves = keras.tree.flatten([saved.args, saved.kwargs])
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, keras.KerasTensor)]

    def run(tensors: list[Any]) -> Any:
        given = dict(zip(places, tensors, strict=True))
        filled = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
        args, kwargs = keras.tree.pack_sequence_as([saved.args, saved.kwargs], filled)
        return function(*args, **kwargs)

    return keras.layers.Lambda(run, name=name, dtype="float32")([leaves[i] for i in places])


def _first_numbers(reads: Any) -> dict[str, int]:
    """Return the number of each layer's first call. For a nested model, some versions say 1."""
    first: dict[str, int] = {}
    for output in outputs_in(reads):
        first[output.layer] = min(output.call, first.get(output.layer, output.call))
    return first


def _alone(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) and len(tensors) == 1 else tensors

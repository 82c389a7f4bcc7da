"""Find the shape of a Sequential's input, which each version saved in another place, or lost."""

import re
from typing import Any

from alma.deployed.keras.containers import Saved
from alma.deployed.keras.refusals import Unreadable
from alma.deployed.keras.values import as_mapping, plain

MODELS = ("Sequential", "Functional", "Model")

Shape = tuple[int | None, ...]


def first_layer(entry: dict[str, Any]) -> dict[str, Any]:
    while entry["class_name"] in MODELS:
        entry = as_mapping(entry["config"])["layers"][0]
    return entry


def declared_shape(config: dict[str, Any]) -> Shape | None:
    """Return the shape of a batch, where a layer's config has it."""
    return plain(config.get("batch_shape") or config.get("batch_input_shape"))


def sequential_shape(saved: Saved) -> Shape:
    model, first = saved.config, first_layer(saved.config)
    shape = (
        declared_shape(first["config"])
        or plain(as_mapping(model["config"]).get("build_input_shape"))
        or plain(model.get("build_config", {}).get("input_shape"))
        or _read_by_its_kernel(first, saved)
    )
    if not shape:
        raise Unreadable("the file does not say the shape of its input")
    return shape


def _read_by_its_kernel(entry: dict[str, Any], saved: Saved) -> Shape | None:
    """Keras 2.2 left out a Sequential's InputLayer. Sides that no weight fixes are left free."""
    kind, config = entry["class_name"], entry["config"]
    kernels = [
        array.shape
        for path, array in saved.arrays.items()
        if path.startswith(f"model_weights/{config.get('name')}/") and "/kernel" in path
    ]
    if len(kernels) != 1:
        return None
    *sides, features, _ = kernels[0]
    if kind == "Dense":
        return None, features
    if kind in ("LSTM", "GRU", "SimpleRNN"):
        return None, None, features
    is_last = config.get("data_format", "channels_last") == "channels_last"
    if re.fullmatch(r"Conv[123]D", kind) and is_last:
        return None, *[None] * len(sides), features
    return None

"""Read the plain values of a Keras config, which has its own spellings of some."""

from collections.abc import Callable
from typing import Any

import numpy as np

from alma.deployed.keras.refusals import Unreadable


def plain(value: Any, special: Callable[[Any], Any] = lambda value: None) -> Any:
    """Decode `value`, and refuse any object in it. `special` may decode a part first."""
    if (found := special(value)) is not None:
        return found
    if isinstance(value, list):
        return [plain(member, special) for member in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"start", "stop", "step"}:
        return slice(*plain([value["start"], value["stop"], value["step"]]))
    if value.get("type") == "ndarray":
        return value["value"]
    kind = value.get("class_name")
    inner: Any = value.get("config", value.get("items"))
    if kind is None:
        return {key: plain(member, special) for key, member in value.items()}
    if kind in ("__tuple__", "TensorShape"):
        return tuple(plain(inner["value"] if isinstance(inner, dict) else inner, special))
    if kind in ("__numpy__", "__tensor__"):
        return np.asarray(inner["value"], dtype=inner["dtype"]).tolist()
    if kind == "__slice__":
        return plain(inner)
    if kind == "__ellipsis__":
        return ...
    raise Unreadable(f"it holds an object of the class {kind!r}")


def as_mapping(config: Any) -> dict[str, Any]:
    """Before Keras 2.2.3, a Sequential's config was only the list of its layers."""
    return {"layers": config} if isinstance(config, list) else config


def is_of_keras(entry: dict[str, Any]) -> bool:
    """Whether an entry names a class of Keras's own, and not one of the user's by that name."""
    library = str(entry.get("module") or "keras").partition(".")[0]
    registered = entry.get("registered_name") or entry["class_name"]
    return library in ("keras", "tf_keras") and registered == entry["class_name"]

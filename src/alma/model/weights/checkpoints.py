"""Read weight files without running anything that they contain."""

import copy
import json
from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor, nn

from alma.errors import AlmaError, tolerating
from alma.file_kinds import require_kind
from alma.model.nested import tensors_in
from alma.model.weights.pickles import read_pickled
from alma.model.weights.trainer_entries import USUAL_KEYS, entry_for
from alma.tensor_files import read_tensors

_SAVE_AS = (
    "It takes PyTorch's weights, saved with torch.save or safetensors. Give file.py:factory, "
    "which returns the model as a torch.nn.Module."
)
_IN_A_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin")
_WRAPPER_PREFIXES = ("model.", "module.")
_BATCH_COUNTER = "num_batches_tracked"
_CODER_TABLES = ("._quantized_cdf", "._offset", "._cdf_length", ".scale_table")

MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What building a model raises when a file's settings are missing or make no sense."""


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Return the dictionary in a file of weights, with its tensors on the CPU."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise AlmaError(f"{path} cannot be read ({error.strerror}). Name a weight file.") from error
    if start.startswith(b"version h"):
        raise AlmaError(f"{path} is a pointer of Git LFS, not the weights. Run `git lfs pull`.")
    if path.name.endswith(".index.json"):
        return _read_shards(path)
    require_kind(path, ("pt", "safetensors", "npz", "zip"), _SAVE_AS)
    # A safetensors file starts with eight bytes of length and then a JSON object.
    if start[8:] == b"{":
        return read_tensors(path)
    if path.suffix == ".npz":
        return _read_arrays(path)
    content = read_pickled(path, is_zip=start.startswith(b"PK"))
    if isinstance(content, tuple | list) and any(isinstance(part, Mapping) for part in content):
        return {str(place): part for place, part in enumerate(content)}
    if not isinstance(content, Mapping):
        raise AlmaError(
            f"{path} holds a {type(content).__name__}, not a dictionary of weights. "
            "Save the model's state_dict() instead."
        )
    return content


def _read_shards(index: Path) -> dict[str, Any]:
    """Read the files that Hugging Face's index lists, which lie beside it."""
    try:
        names = {Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()}
    except MALFORMED as error:
        raise AlmaError(f"{index} has no weight_map. Name a weight file.") from error
    shards = (index.with_name(name) for name in sorted(names) if not name.endswith(".json"))
    return {name: value for shard in shards for name, value in read_checkpoint(shard).items()}


def _read_arrays(path: Path) -> dict[str, Tensor]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(arrays[name]) for name in arrays}
    except (*MALFORMED, OSError, BadZipFile) as error:
        raise AlmaError(
            f"{path} holds more than arrays of numbers, or is cut. {_SAVE_AS}"
        ) from error


def weights_file(source: Path) -> tuple[Path, str | None]:
    """Return the file that a user's `weights` name, and the entry after a colon, if any."""
    path, entry = source, None
    if not source.exists() and ":" in source.name:
        name, _, entry = source.name.rpartition(":")
        path = source.with_name(name)
    for pattern in _IN_A_FOLDER if path.is_dir() else ():
        if len(found := list(path.glob(pattern))) == 1:
            return found[0], entry
    return path, entry


def load_weights(module: nn.Module, source: Path) -> None:
    """Fill a module from a file, whatever trainer or wrapper the weights were saved through."""
    path, entry = weights_file(source)
    checkpoint, own_names = read_checkpoint(path), _bare_names(module.state_dict())
    weights = entry_for(own_names, checkpoint, path, entry) or find_weights(checkpoint, path)
    fill(module, {own_names.get(name, name): value for name, value in weights.items()}, path)


def find_weights(checkpoint: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the state dict inside a checkpoint, without the prefixes of wrappers."""
    for key in USUAL_KEYS:
        if isinstance(checkpoint.get(key), Mapping):
            return find_weights(checkpoint[key], path)
    has_tensors = any(isinstance(value, Tensor) for value in checkpoint.values())
    if not has_tensors or not all(isinstance(key, str) for key in checkpoint):
        raise AlmaError(
            f"{path} has no weights among its entries ({_some(list(checkpoint)) or 'none'}). "
            "Save the model's state_dict alone, or under the key 'state_dict'."
        )
    return {bare: checkpoint[name] for bare, name in _bare_names(checkpoint).items()}


def _bare_names(names: Collection[str]) -> dict[str, str]:
    """Map each name as it would be without wrappers to the name itself."""
    # torch.compile may wrap any submodule, so its mark can sit in the middle of a name.
    bare = {name.replace("_orig_mod.", ""): name for name in names}
    while bare and (prefix := _shared_wrapper(bare)):
        bare = {short.removeprefix(prefix): name for short, name in bare.items()}
    return bare


def _shared_wrapper(names: Collection[str]) -> str | None:
    shared = (p for p in _WRAPPER_PREFIXES if all(name.startswith(p) for name in names))
    return next(shared, None)


def entries_under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): value for k, value in tensors.items() if k.startswith(prefix)}


def fill(module: nn.Module, weights: Mapping[str, Any], path: Path) -> None:
    """Copy weights into a module, or say how they differ from it and change nothing."""
    own = module.state_dict()
    # Batch counters play no part in the output, and older files lack them.
    complete: Any = OrderedDict({name: own[name] for name in own if name.endswith(_BATCH_COUNTER)})
    complete.update(weights)
    if any(isinstance(value, Tensor) and value.is_quantized for value in tensors_in(complete)):
        complete._metadata = getattr(own, "_metadata", None)  # or it is read in an older layout
    tables = _tables(module, complete)
    differences = {
        "missing": [name for name in own if name not in complete],
        "unexpected": [name for name in complete if name not in own],
        "of another shape": [
            f"{name} is {_shape(complete[name])} and should be {_shape(value)}"
            for name, value in own.items()
            if name in complete
            and name not in tables
            and not nn.parameter.is_lazy(value)
            and _shape(complete[name]) != _shape(value)
        ],
    }
    found = [f"{kind}: {_some(names)}" for kind, names in differences.items() if names]
    if found and not _converts(module, complete):
        raise AlmaError(
            f"The weights in {path} do not fit the model ({'; '.join(found)}). "
            "Check that both have the same architecture and settings."
        )
    _load(module, complete)


def _load(module: nn.Module, weights: Mapping[str, Any]) -> Any:
    for name, table in _tables(module, weights).items():
        table.resize_(weights[name].shape)
    # A model built on the meta device has nowhere to copy to.
    options = {"assign": True} if any(p.is_meta for p in module.parameters()) else {}
    return module.load_state_dict(copy.copy(weights), **options)  # some rename entries in place


def _tables(module: nn.Module, weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the buffers that are empty until they are computed, as an entropy coder's are."""
    stored = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return {
        name: buffer
        for name, buffer in module.named_buffers()
        if name in stored
        and not nn.parameter.is_lazy(buffer)
        and (0 in (buffer.numel(), stored[name].numel()) or name.endswith(_CODER_TABLES))
    }


def _converts(module: nn.Module, weights: Mapping[str, Any]) -> bool:
    """Whether the module's own way of loading takes the weights, as for names of an old release."""
    with tolerating(Exception):
        outcome = _load(copy.deepcopy(module), weights)
        return outcome is not None and not (outcome.missing_keys or outcome.unexpected_keys)
    return False


def _shape(value: object) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None


def _some(names: list[str]) -> str:
    shown = ", ".join(map(str, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"

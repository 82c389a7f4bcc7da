"""Find a model's weights among all that a trainer saved with them."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.errors import AlmaError

USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_STATE_OF = re.compile(r"_(state_dict|state|weights)$")
_DEEPEST = 4


def entry_for(
    names: Collection[str], checkpoint: Mapping[str, Any], path: Path, chosen: str | None
) -> dict[str, Any] | None:
    """Return the part of `checkpoint` that has all of a model's `names`, if there is one."""
    needed = [name for name in names if not name.endswith("num_batches_tracked")]
    fitting = _fitting(needed, dict(_flattened(checkpoint, "", _DEEPEST)))
    if not fitting or "" in fitting:
        fitting |= _halves(needed, checkpoint)
    if chosen is not None and chosen not in fitting:
        known = ", ".join(fitting) or "none"
        raise AlmaError(f"{path} has no entry {chosen} for this model. Those that fit: {known}.")
    if chosen is not None:
        return fitting[chosen]
    usual = [entry for entry in fitting if set(entry.split(".")) <= {"", *USUAL_KEYS}]
    entries = usual[:1] or list(fitting)
    if any(not _alike(fitting[entry], fitting[entries[0]]) for entry in entries[1:]):
        raise AlmaError(
            f"{path} holds several sets of weights that fit the model: {', '.join(entries[:8])}. "
            f"Name the one that you deploy, as in {path.name}:{entries[0]}."
        )
    return fitting[entries[0]] if entries else None


def _fitting(needed: list[str], stored: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Map each prefix under which all the `needed` names are stored to what is under it."""
    for held in _holders(needed):
        fitting = {}
        for prefix in _prefixes(stored, [name.removeprefix(held) for name in needed]):
            under = (name for name in stored if name.startswith(prefix))
            fitting[prefix.rstrip(".")] = {held + n.removeprefix(prefix): stored[n] for n in under}
        if fitting:
            return fitting
    return {}


def _halves(needed: list[str], checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the weights, if each child of the model was saved by itself beside other things."""
    parts = {_STATE_OF.sub("", str(k)): v for k, v in checkpoint.items() if isinstance(v, Mapping)}
    weights: dict[str, Any] = {}
    for child in dict.fromkeys(name.partition(".")[0] for name in needed):
        own = [name for name in needed if name.startswith(f"{child}.")]
        found = _fitting(own, dict(_flattened(parts.get(child, {}), "", _DEEPEST)))
        if len(found) != 1:
            return {}
        weights |= next(iter(found.values()))
    return {"": weights}


def _flattened(entries: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Name the tensors of nested dictionaries as those of one model's parts would be named."""
    for key, value in entries.items():
        # torch.compile may wrap any submodule, so its mark can sit in the middle of a name.
        name = str(key).replace("_orig_mod.", "")
        if isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(value, Mapping) and depth:
            yield from _flattened(value, f"{prefix}{_STATE_OF.sub('', name)}.", depth - 1)


def _holders(names: list[str]) -> Iterator[str]:
    """Yield "", and then what all the names begin with, as where the model wraps a network."""
    held = ""
    yield held
    for part in names[0].split(".")[:-1] if names else ():
        held += f"{part}."
        if not all(name.startswith(held) for name in names):
            return
        yield held


def _prefixes(stored: Collection[str], wanted: list[str]) -> list[str]:
    ends = [name for name in stored if wanted and f".{name}".endswith(f".{wanted[0]}")]
    prefixes = (name.removesuffix(wanted[0]) for name in ends)
    return [prefix for prefix in prefixes if all(prefix + name in stored for name in wanted)]


def _alike(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)

"""Find the stored array for each variable of a model that was built from its config."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from alma.deployed.keras.building import Built
from alma.deployed.keras.containers import Saved, text
from alma.deployed.keras.input_shapes import MODELS
from alma.deployed.keras.refusals import Damaged

Pairs = Iterator[tuple[Any, Any]]

_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies")
_OWN_PLACES = (
    "vars",
    "cell/vars",
    "forward_layer/cell/vars",
    "backward_layer/cell/vars",
    "query_dense/vars",
    "key_dense/vars",
    "value_dense/vars",
    "output_dense/vars",
)
"""Where a .keras file keeps one layer's weights, in the order of `layer.weights`."""


def paired(model: Built, saved: Saved) -> list[tuple[Any, Any]]:
    """Return each variable with its dataset, which has its shape."""
    if saved.by_name is None:
        return list(_by_class(model, saved.arrays))
    return list(_by_name(model, saved.by_name))


def _by_name(model: Built, groups: Any) -> Pairs:
    """An .h5 file has one list of weights for each layer of the outermost model."""
    for part in model.parts:
        names = _listed(groups[part.name]) if part.name in groups else []
        leaves = [leaf for leaf in part.walk() if not leaf.parts]
        owned = [[name for name in names if leaf.name in name.split("/")] for leaf in leaves]
        # The order in a nested model depends on what was frozen, which old files do not all say.
        is_named = sorted(itertools.chain(*owned)) == sorted(names) and all(
            len(own) == len(leaf.layer.weights) for leaf, own in zip(leaves, owned, strict=True)
        )
        if is_named:
            names = list(itertools.chain(*owned))
            variables = [variable for leaf in leaves for variable in _trainable_first([leaf])]
        else:
            variables = _trainable_first(leaves)
        yield from _checked(part, variables, [groups[part.name][name] for name in names])


def _trainable_first(leaves: list[Built]) -> list[Any]:
    trainable: list[Any] = []
    others: list[Any] = []
    for leaf in leaves:
        if leaf.is_frozen:
            others += leaf.layer.trainable_weights
        else:
            trainable += leaf.layer.trainable_weights
        others += leaf.layer.non_trainable_weights
    return trainable + others


def _listed(group: Any) -> list[str]:
    # A list that is too long for one attribute is cut into numbered ones.
    numbered = (f"weight_names{number}" for number in itertools.count())
    keys = ["weight_names", *itertools.takewhile(group.attrs.__contains__, numbered)]
    return [text(name) for key in keys for name in group.attrs.get(key, ())]


def _by_class(built: Built, arrays: dict[str, Any]) -> Pairs:
    """A .keras file numbers the layers of each class in turn: dense, dense_1 and so on."""
    if built.kind == "TimeDistributed":
        yield from _by_class(built.parts[0], _inside(arrays, "layer"))
    elif built.kind in MODELS:
        stored = _layers_by_class(arrays)
        for part in built.parts:
            if part.layer.weights:
                left = stored[part.kind.lower()]
                yield from _by_class(part, left.pop(0) if left else {})
        if extra := [kind for kind, left in stored.items() if left]:
            raise Damaged(f"it has weights for one {extra[0]} more than it has layers")
    else:
        places = (_inside(arrays, place) for place in _OWN_PLACES)
        found = [place[number] for place in places for number in sorted(place, key=int)]
        yield from _checked(built, built.layer.weights, found)


def _layers_by_class(arrays: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Only the order of the numbers counts, since Keras 2.13 skipped some."""
    layers: dict[str, Any] = {}
    for name in _LISTS_OF_LAYERS:
        layers |= _inside(arrays, name)
    names = {path.partition("/")[0] for path in layers}
    found = defaultdict(list)
    for name in sorted(names, key=lambda name: (len(name), name)):
        found[re.sub(r"_\d+$|_", "", name)].append(_inside(layers, name))
    return found


def _inside(arrays: dict[str, Any], group: str) -> dict[str, Any]:
    """Some versions name a group after a private attribute, with an underscore."""
    starts = (f"{group}/", f"_{group}/")
    return {
        path.removeprefix(start): array
        for path, array in arrays.items()
        for start in starts
        if path.startswith(start)
    }


def _checked(built: Built, variables: list[Any], arrays: list[Any]) -> Pairs:
    needed = [tuple(variable.shape) for variable in variables]
    stored = [array.shape for array in arrays]
    if needed != stored:
        raise Damaged(f"{built.name!r} needs weights of shapes {needed}, and has {stored}")
    for array in arrays:
        if array.dtype.kind not in "fiu" or (array.size and not array.id.get_storage_size()):
            raise Damaged(f"a weight of {built.name!r} holds no numbers")
    return zip(variables, arrays, strict=True)

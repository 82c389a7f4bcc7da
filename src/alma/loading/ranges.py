"""Check a model's range by how well it reconstructs in the other usual ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.loading.attempts import attempt
from alma.model import Autoencoder
from alma.model.hints import affine
from alma.rows import evenly_spaced

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NORMALISATIONS = {3: IMAGENET, 1: ((0.1307,), (0.3081,))}  # the second is MNIST's
_RANGES = ((0, 1), (-1, 1), (0, 255))
_LIBRARY_RANGES = ("--value-range 0,1", "--value-range -1,1")
_CLEARLY, _FAR = 1.25, 1.5
"""How many times smaller the error must be to overrule a guess, and to warn."""
_RECONSTRUCTS = 0.8
"""The most error that is still a reconstruction, as a share of that of the best flat grey."""
_WORKS = 0.5
"""The same for a range that the model works in, although another may suit it better."""
_NEGLIGIBLE = 0.5 / 255


def with_checked_range(
    model: Autoencoder, samples: Samples, indices: Sequence[int], output: Tensor
) -> Autoencoder:
    """Return the model in its best range, or with a warning. `output` is of `indices`."""
    if model.value_range is None or model.about.units == "known" or model.hints.returns_score:
        return model
    rows = samples.take(indices)
    own = _error(output, rows)
    if own < _NEGLIGIBLE:
        return model
    is_poor = own > _WORKS * float(rows.double().std(correction=0))
    low, high = float(output.min()), float(output.max())
    squashed = _error(output.sigmoid(), rows)
    if low < -1.5 and model.hints.output is None and _is_better(squashed, own, rows, _FAR):
        return _warned(
            model,
            f"The model's output runs from {low:.3g} to {high:.3g}, and matches its input "
            "only after a sigmoid. If it returns logits, end its forward with torch.sigmoid.",
            is_poor,
        )
    flags, other, error = _best_other(model, samples, rows, indices)
    # Anything but the library's two ranges is too unusual to take without being told.
    overrules = model.about.units == "guessed" and flags in _LIBRARY_RANGES
    factor = _CLEARLY if overrules else _FAR
    if not _is_better(error, own, rows, factor):
        return model
    # Two inputs raise the doubt, and more of them settle it. They are stretched, since values in
    # a narrow band may lie within the model's range in either reading.
    indices = evenly_spaced(len(samples), 2 * len(samples.probed))
    rows = samples.take(indices)
    rows = (rows - rows.min()) / (rows.max() - rows.min())
    error, own = (_error(attempt(each, rows, indices), rows) for each in (other, model))
    if not _is_better(error, own, rows, _CLEARLY):
        return model
    figures = f"a root mean square error of {error:.3g} against {own:.3g}"
    if overrules:
        return other.described(f"It ran with {flags}, as it reconstructs better so: {figures}.")
    warning = (
        f"The model reconstructs far better with {flags}: {figures}. If it was trained so, "
        "these figures are of the wrong range. Run again with that option."
    )
    return _warned(model, warning, is_poor)


def _best_other(
    model: Autoencoder, samples: Samples, rows: Tensor, indices: Sequence[int]
) -> tuple[str, Autoencoder, float]:
    """Return the most usual other range that is not far worse than any, and its error."""
    tried = []
    for flags, hints in _usual(samples).items():
        if not _same_units(other := model.changed(**hints), model):
            other.output_path = model.output_path
            tried.append((flags, other, _error(attempt(other, rows, indices), rows)))
    # More contrast alone lowers the error a little, so the least error need not be the truth.
    least = min(error for *_, error in tried)
    return next(entry for entry in tried if entry[2] <= _FAR * least)


def _usual(samples: Samples) -> dict[str, dict[str, Any]]:
    """Map the flags that ask for each usual range to its hints."""
    usual: dict[str, dict[str, Any]] = {
        f"--value-range {low},{high}": {"value_range": (low, high), "mean": None, "std": None}
        for low, high in _RANGES
    }
    if samples.are_pictures:
        mean, std = _NORMALISATIONS[samples.shape[0]]
        flags = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
        usual[f"--value-range 0,1 {flags}"] = {"value_range": (0, 1), "mean": mean, "std": std}
    return usual


def _same_units(first: Autoencoder, second: Autoencoder) -> bool:
    return all(map(torch.allclose, affine(first.hints), affine(second.hints)))


def _error(output: Tensor | Exception, rows: Tensor) -> float:
    if not isinstance(output, Tensor) or not output.isfinite().all():
        return math.inf
    return float((output.double() - rows).square().mean().sqrt())


def _is_better(error: float, than: float, rows: Tensor, factor: float) -> bool:
    return factor * error < than and error < _RECONSTRUCTS * float(rows.double().std(correction=0))


def _warned(model: Autoencoder, warning: str, is_poor: bool) -> Autoencoder:
    warned = model.changed().described(warnings=(*model.about.warnings, warning))
    if is_poor and not model.about.range_is_named and model.value_range:
        low, high = model.value_range
        confirm = f"If it is right as it is, say so with --value-range {low:g},{high:g}."
        warned.described(range_doubt=f"The model's range is in doubt. {confirm}")
    return warned

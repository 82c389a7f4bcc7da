"""Check a model's range by how well it reconstructs in the other usual ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.loading.trials import attempt
from alma.model import Autoencoder
from alma.model.hints import affine
from alma.rows import evenly_spaced

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_NORMALISATIONS = {3: IMAGENET, 1: ((0.1307,), (0.3081,))}  # the second is MNIST's
_RANGES = ((0, 1), (-1, 1), (0, 255))
_FACTORS = {"guessed": 1.25, "stated": 1.5}
"""How many times smaller the error must be to overrule a guess, or to doubt a statement."""
_RECONSTRUCTS = 0.8
"""The most error that is still a reconstruction, as a share of that of the best flat grey."""
_NEGLIGIBLE = 0.5 / 255


def with_checked_range(
    model: Autoencoder, samples: Samples, indices: Sequence[int], output: Tensor
) -> Autoencoder:
    """Return a borrowed model in its best range, or with a warning. `output` is of `indices`."""
    if model.value_range is None or model.about.units == "known":
        return model
    factor, rows = _FACTORS[model.about.units], samples.take(indices)
    if _error(output, rows) < _NEGLIGIBLE:
        return model
    if _is_better(_error(output.sigmoid(), rows), _error(output, rows), rows, _FACTORS["stated"]):
        low, high = float(output.min()), float(output.max())
        if low < -1.5 and model.hints.output is None:
            return _warned(
                model,
                f"The model's output runs from {low:.3g} to {high:.3g}, and matches its input "
                "only after a sigmoid. If it returns logits, end its forward with torch.sigmoid.",
            )
    others = {flags: model.changed(**hints) for flags, hints in _usual(samples).items()}
    others = {flags: other for flags, other in others.items() if not _same_units(other, model)}
    for other in others.values():
        other.output_path = model.output_path
    errors = {k: _error(attempt(other, rows, indices), rows) for k, other in others.items()}
    best = min(errors, key=errors.__getitem__)
    if not _is_better(errors[best], _error(output, rows), rows, factor):
        return model
    # Two inputs raise the doubt, and more of them settle it.
    indices = evenly_spaced(len(samples), 2 * len(samples.probed))
    rows = samples.take(indices)
    theirs, own = (_error(attempt(m, rows, indices), rows) for m in (others[best], model))
    if not _is_better(theirs, own, rows, factor):
        return model
    figures = f"a root mean square error of {theirs:.3g} against {own:.3g}"
    if model.about.units == "guessed":
        note = f"Its range is as with {best}, since it reconstructs better so: {figures}."
        return others[best].described(note)
    return _warned(
        model,
        f"The model reconstructs far better with {best}: {figures}. If it was trained so, "
        "these figures are of the wrong range. Run again with that option.",
    )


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


def _warned(model: Autoencoder, warning: str) -> Autoencoder:
    return model.changed().described(warnings=(*model.about.warnings, warning))

"""Explain why a model does not take the data, with a remedy only if that was seen to work."""

import math

from torch import Tensor

from alma.data.samples import fit, to_channels
from alma.errors import AlmaError, first_line
from alma.loading.attempts import runs
from alma.model import Autoencoder
from alma.model.returns import NoReconstruction

_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 96, 128, 224, 256)
_SIDES = sorted({*_USUAL_SIDES, *range(4, 128, 2), 160, 192})
_IF_A_CLASSIFIER = (
    "If it ends in a classifier, give the autoencoder alone as the model, and the classifier in "
    "the goal: goal=lambda model, attacked, clean: cross_entropy(classifier(model(attacked)), "
    'classifier(model(clean)).argmax(1), reduction="none").'
)


def failure(model: Autoencoder, rows: Tensor, error: Exception, pictures: bool) -> AlmaError:
    """Return the model's own error, as a message."""
    cause = str(error)
    if not isinstance(error, AlmaError):
        cause = f"The model failed on a batch of shape {tuple(rows.shape)} ({first_line(error)})."
    if remedy := _flags(model, rows, error) if pictures else None:
        return AlmaError(f"{cause} It runs with {remedy}.")
    if isinstance(error, NoReconstruction) and error.has_a_vector_each(len(rows)):
        return AlmaError(f"{cause} {_IF_A_CLASSIFIER}")
    if isinstance(error, AlmaError):
        return AlmaError(cause)
    return AlmaError(f"{cause} Make it run on a tensor of that shape.")


def _flags(model: Autoencoder, rows: Tensor, error: Exception) -> str | None:
    own, ways = rows.shape[1], (model, model.changed(form="flat"))
    for side, channels in _candidates(rows, error):
        trial = to_channels(rows if side is None else fit(rows, (side, side)), channels)
        if (side or channels != own) and any(runs(way, trial) for way in ways):
            flags = [f"--size {side}"] if side else []
            return " ".join(flags + [f"--channels {channels}"] * (channels != own))
    return None


def _candidates(rows: Tensor, error: Exception) -> list[tuple[int | None, int]]:
    """Return the sides and channels to try. A model that ran has shown the ones that it wants."""
    counts = rows.shape[1], 4 - rows.shape[1]
    if isinstance(error, NoReconstruction):
        sizes = {math.prod(shape) // len(rows) for shape in error.shapes}
        squares = [(math.isqrt(size // count), count) for size in sizes for count in counts]
        fitting = [(side, count) for side, count in squares if side**2 * count in sizes]
        return [(None if (s, s) == rows.shape[2:] else s, c) for s, c in fitting if s >= _SIDES[0]]
    nearest = min(rows.shape[2:])
    sides = sorted(_SIDES, key=lambda side: (side not in _USUAL_SIDES, abs(side - nearest)))
    return [(side, count) for side in (None, *sides) for count in counts]

"""Fit the user's data to the user's model."""

from dataclasses import replace
from typing import Any

from alma.data import Reading, Samples, open_samples
from alma.errors import AlmaError
from alma.model import Autoencoder, traced
from alma.progress import Progress, silent

Size = int | tuple[int, int] | None


def samples_for(
    model: Autoencoder,
    data: Any,
    size: Size = None,
    channels: int | None = None,
    progress: Progress = silent,
    **reading: Any,
) -> Samples:
    """Open `data`. Files take the size and channels of the model, where those can be found out."""
    from_files = isinstance(data, str) or hasattr(data, "__fspath__")
    known = model._input_shape if from_files else None
    sides = (size, size) if isinstance(size, int) else size
    how = Reading(model.value_range is not None, sides, **reading)
    if sides is None and known:
        how = replace(how, size=(known[1], known[2]))
    samples = open_samples(data, how, progress)
    if channels or known:
        return samples.with_channels(channels or (known or samples.shape)[0])
    return _with_accepted_channels(model, samples) if from_files else samples


def _with_accepted_channels(model: Autoencoder, samples: Samples) -> Samples:
    if not samples.are_pictures:
        return samples
    for candidate in (samples, samples.with_channels(4 - samples.shape[0])):
        try:
            with traced(model, candidate.take([0])):
                return candidate
        except AlmaError:
            continue
    return samples  # the job itself will say what the model makes of these

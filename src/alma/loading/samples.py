"""Fit the user's data to the user's model."""

from dataclasses import replace
from typing import Any

from alma.data import Reading, Samples, open_samples
from alma.errors import AlmaError
from alma.model import Autoencoder, traced
from alma.progress import Progress, silent


def samples_for(
    model: Autoencoder, data: Any, reading: Reading, progress: Progress = silent
) -> Samples:
    """Open `data`. Files take the size and channels of the model, where those can be found out."""
    from_files = isinstance(data, str) or hasattr(data, "__fspath__")
    known, channels = model.about.input_shape if from_files else None, reading.channels
    size = reading.size or (known and (known[1], known[2]))
    how = replace(reading, bounded=model.value_range is not None, size=size)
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

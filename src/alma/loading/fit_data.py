"""Fit the user's data to the user's model."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma.data import DataOptions, Samples, open_samples
from alma.data.data_options import WINDOW_LAYOUTS
from alma.data.sources import is_path
from alma.data.table.from_arrays import as_table
from alma.data.table.scan import with_column_axis
from alma.data.table.table_sources import is_table
from alma.errors import AlmaError, first_line
from alma.loading.calling import UnclearOutput
from alma.loading.fit_model import accepts, fitted
from alma.model import Autoencoder, traced
from alma.model.feeding import has_rows
from alma.model.scalers import Scaler
from alma.model.tracer import Wanted
from alma.notes import Caution, Conversion, Note
from alma.progress import Progress, silent
from alma.rows import evenly_spaced
from alma.text import listed

_TRIAL_SIZE = (128, 128)
_CLEARLY = 2


def samples_for(
    model: Autoencoder, data: Any, reading: DataOptions, progress: Progress = silent
) -> Samples:
    """Open `data`. Files take the size and channels of the model, where those can be found out."""
    if any(map(has_rows, model.arguments.values())):  # which go by an input's number
        reading.refuse("a model with an argument for each input", "crops")
        if reading.skip_unreadable:
            reading.refuse(
                "a model with an argument for each input, if some may be skipped", "limit"
            )
    if model.hints.forecast and reading.window:
        # With the row that it predicts.
        reading = replace(reading, window=reading.window + 1, stride=reading.stride or 1)
    if model.about.scaler and not isinstance(data, Samples):
        data, reading = _for_scaler(model.about.scaler, data, reading)
    if is_table(data):
        table = replace(open_samples(data, reading, progress), layout=reading.layout)
        return _as_accepted(model, table, reading)
    about = model.about
    known = about.input_shape if is_path(data) and len(about.input_shape or ()) == 3 else None
    how = replace(
        reading,
        bounded=model.value_range is not None,
        size=reading.size or (known and (known[1], known[2])),
        channels=reading.channels or about.audio_channels,
        sample_rate=reading.sample_rate or about.sample_rate,
    )
    samples = replace(open_samples(data, how, progress), layout=reading.layout)
    if not samples.bounded and len(samples.shape) < 3:  # an array may hold sounds too
        return replace(samples, sample_rate=samples.sample_rate or how.sample_rate)
    reading.refuse("data that is not sounds", "sample_rate")
    if reading.channels or known:
        return samples.with_channels(reading.channels or (known or samples.shape)[0])
    if samples.are_pictures and (samples.decoded or is_path(data)):
        return _with_accepted_channels(model, samples)
    return samples


def _for_scaler(scaler: Scaler, data: Any, reading: DataOptions) -> tuple[Any, DataOptions]:
    """Return the data as a table, and the options that scale it."""
    columns, window, stride = reading.columns, reading.window, reading.stride
    if not is_table(data):
        data, length = as_table(data, scaler.names, len(scaler.mean))
        if length:
            reading.refuse("an array of windows", "window", "stride")
            window = stride = length
        columns = data.column_names if columns is None else columns
    elif columns is None and scaler.names:
        columns = list(scaler.names)
    scaling = scaler.mean, scaler.std
    return data, replace(reading, columns=columns, window=window, stride=stride, scaling=scaling)


def _with_accepted_channels(model: Autoencoder, samples: Samples) -> Samples:
    forms = [samples, samples.with_channels(4 - samples.shape[0])]
    if samples.with_alpha:
        forms.insert(1, samples.with_alpha)
    # A picture's own size may be huge, or one that the model takes only when it is padded.
    small = [(form, form.resized(_TRIAL_SIZE)) for form in forms if samples.own_size]
    trials = (*small, *((form, form) for form in forms))
    # If none will do, the job itself says what the model makes of the pictures as they are.
    return next((form for form, trial in trials if accepts(model, trial)), samples)


def _as_accepted(model: Autoencoder, samples: Samples, reading: DataOptions) -> Samples:
    """Check that the model takes a table's inputs, and find which way round it takes a window."""
    assert samples.table is not None
    raw, names = model.changed(value_range=None), samples.table.names
    is_open = reading.window is not None and reading.layout not in WINDOW_LAYOUTS
    ways, refusals = {}, []
    for axis in (1, 0) if is_open else (samples.table.column_axis,):
        try:
            ways[axis] = fitted(raw, with_column_axis(samples, axis), limited=True)
        except UnclearOutput:
            raise
        except AlmaError as refusal:
            refusals.append(refusal)
    if not ways:
        kind = "numeric columns" if reading.columns is None else "columns"
        cause = refusals[0].__cause__
        cause = None if isinstance(cause, AlmaError) else cause
        raise AlmaError(
            f"The model does not take the table's {len(names)} {kind}, as inputs of shape "
            f"{samples.shape}: {listed(names)}. Name its inputs with --columns, in its own order, "
            "and if it reads sequences give their length with --window. "
            f"It said: {first_line(cause) if cause else refusals[0]}"
        ) from refusals[0]
    if {way.hints.form for way in ways.values()} == {None, "flat"}:
        # It returns one order whichever it is given, and that is the order that it means.
        ways = {axis: way for axis, way in ways.items() if way.hints.form is None}
    errors = {
        axis: _squared_error(way, with_column_axis(samples, axis)) for axis, way in ways.items()
    }
    axis = min(errors, key=lambda axis: errors[axis])
    if len(errors) == 2 and not _is_settled(errors[axis], errors[1 - axis], _spread(samples)):
        raise AlmaError(
            "The model takes a window as (time, columns) and as (columns, time), and these rows "
            "do not show which it was trained on. Say so with --layout ntc or --layout nct."
        )
    if not is_open:
        return samples
    order = "(time, columns)" if axis else "(columns, time)"
    note = Note.of(Conversion.WINDOW_ORDER, order=order)
    if len(errors) == 2:
        other = {"other_error": errors[1 - axis], "other_layout": WINDOW_LAYOUTS[axis]}
        note = Note.of(Caution.OTHER_WINDOW_ORDER, order=order, error=errors[axis], **other)
    return replace(with_column_axis(samples, axis), notes=(*samples.notes, note))


def _is_settled(least: float, other: float, spread: float) -> bool:
    """Whether both orders give the same, or only one reconstructs. On faults, neither does."""
    return math.isclose(least, other, rel_tol=1e-4) or _CLEARLY * least < min(other, spread)


def _spread(samples: Samples) -> float:
    """Return the mean variance of a column. The samples have their columns last."""
    return float(_some(samples).flatten(0, 1).var(0, correction=0).mean())


def _some(samples: Samples) -> Tensor:
    return samples.take(evenly_spaced(len(samples), max(2, min(32, 2**16 // samples.values_each))))


def _squared_error(model: Autoencoder, samples: Samples) -> float:
    inputs = _some(samples)
    with traced(model, samples.probe()) as tracer, torch.no_grad():
        output = tracer.trace(inputs.to(tracer.device), Wanted(), range(len(inputs))).output
    return float((output.cpu() - model.reconstructed(inputs)).square().mean().nan_to_num(torch.inf))

"""The ways of calling a model that does not take a batch as it is. Each is tried on the model."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.data.data_options import WINDOW_LAYOUTS
from alma.errors import AlmaError, first_line
from alma.loading.attempts import attempt, mixes, runs, start_alike
from alma.model import Autoencoder
from alma.model.feeding import FORMS, TIME_FIRST
from alma.model.returns import NoReconstruction
from alma.rows import evenly_spaced

_USUAL_BATCHES = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100, 128, 256)
_MOST_TRIAL_VALUES = 2**22
_A_SCORE = (
    "It returns one number for each input, which is read as a score: higher is more anomalous."
)
_CLEARLY = 4
"""How many times smaller another row's squared error must be, to be taken in place of the last."""


class UnclearOutput(AlmaError):
    """The model takes the data, and only its owner can say what it returns."""


def other_ways(
    model: Autoencoder, samples: Samples, rows: Tensor, error: Exception
) -> Iterator[Autoencoder]:
    """Yield the model with each form or batch size in which it takes `rows`."""
    formed = _formed(model, samples, rows)
    ran = isinstance(error, NoReconstruction)
    if ran:
        yield from _with_one_row(model, samples, rows)
    # A score that averages over an axis would pass for a reconstruction, once given another axis.
    scores = isinstance(error, NoReconstruction) and error.has_a_number_each(len(rows))
    if scores or (ran and samples.layout in WINDOW_LAYOUTS):
        formed = {name: way for name, way in formed.items() if name in TIME_FIRST}
    for name, way in formed.items():
        ways = [way] if _runs_twice(way, rows) else _with_one_row(way, samples, rows)
        yield from (way for way in ways if name not in TIME_FIRST or not mixes(way, rows))
    if model.about.is_detector and not model.hints.returns_score:
        scoring = model.changed(returns_score=True).described(_A_SCORE)
        ways = [scoring, *_formed(scoring, samples, rows).values()]
        yield from (way for way in ways if _runs_twice(way, rows))
    has_rows = isinstance(error, NoReconstruction) and error.has_a_row_each(len(rows))
    if model.hints.batch is None and not has_rows:
        named = sorted({int(number) for number in re.findall(r"\b\d{1,4}\b", first_line(error))})
        for size in dict.fromkeys((*_USUAL_BATCHES, *named)):
            if size == 1 or 1 < size * rows[0].numel() <= _MOST_TRIAL_VALUES:
                sized = (model, *([formed["flat"]] if "flat" in formed else []))
                yield from (with_batch(way, size) for way in sized if _takes(way, rows, size))


def with_time_first(model: Autoencoder, samples: Samples, rows: Tensor) -> Autoencoder | None:
    """Return the way of calling `model` that keeps its inputs apart, as for batch_first=False."""
    for name, way in _formed(model, samples, rows).items():
        if name in TIME_FIRST and _runs_twice(way, rows) and not mixes(way, rows):
            return way
    return None


def with_forecast(model: Autoencoder, samples: Samples, rows: Tensor) -> Autoencoder:
    """Find the axis of time, and the form, in which a model predicts each window's last row."""
    note = "It reads all rows of a window but the last, and its forecast is set against that one."
    for axis in _time_axes(samples):
        timed = model.changed(row=(axis, -1)).described(note)
        for way in (timed, *_formed(timed, samples, rows).values()):
            if _runs_twice(way, rows) and not mixes(way, rows):
                return way
    raise AlmaError(
        f"The model does not predict the last row of inputs of shape {samples.shape} from the "
        "others. Give --window the number of rows that it reads. In an array, each window must "
        "have one row more than that."
    )


def with_batch(model: Autoencoder, size: Any) -> Autoencoder:
    if size == "several":
        return model.changed(batch=size).described("A lone input is given to it twice.")
    note = f"It takes only batches of {size}, so it is called for each in turn, with no taps."
    return model.changed(batch=size, latent=None, layers=None).described(note)


def _formed(model: Autoencoder, samples: Samples, rows: Tensor) -> dict[str, Autoencoder]:
    if model.hints.form is not None or rows.ndim < 2:
        return {}
    others = [name for name in FORMS if name not in TIME_FIRST]
    names = [name for name in others if FORMS[name].apply(rows).shape != rows.shape]
    names += [name for name, axis in TIME_FIRST.items() if axis in _time_axes(samples)]
    if samples.table is not None:  # a window is turned round where it is read
        names = [name for name in names if name not in ("channels last", "time first from last")]
    return {
        name: model.changed(form=name).described(f"Each input is {FORMS[name].words}.")
        for name in names
    }


def _time_axes(samples: Samples) -> tuple[int, ...]:
    """Return the axes of a batch that may be a window's time."""
    if len(samples.shape) != 2:
        return ()
    if samples.table is not None:
        return (2 - samples.table.column_axis,)
    return (samples.layout.index("t"),) if samples.layout in WINDOW_LAYOUTS else (1, 2)


def _with_one_row(model: Autoencoder, samples: Samples, rows: Tensor) -> Iterator[Autoencoder]:
    """Yield the model as one that reconstructs a single row of each window."""
    is_open = model.hints.row is None and not model.hints.returns_score
    for axis in _time_axes(samples) if is_open and not samples.bounded else ():
        way = model.changed(row=(axis, -1))
        if rows.shape[axis] > 1 and _runs_twice(way, rows):
            index = _reconstructed_row(way, samples, axis)
            which = "the last" if index == -1 else f"row {index + 1}"
            note = f"It returns one row for each window, which is set against {which}."
            yield model.changed(row=(axis, index)).described(note)


def _reconstructed_row(model: Autoencoder, samples: Samples, axis: int) -> int:
    indices = evenly_spaced(len(samples), 32)
    windows = samples.take(indices)
    output = attempt(model, windows, indices)
    if isinstance(output, Exception):
        return -1
    errors = (windows - output).square().movedim(axis, 0).flatten(1).mean(1)
    if _CLEARLY * errors.min() < errors[-1]:
        return int(errors.argmin())
    last = model.reconstructed(windows)
    # The same window as it was a row earlier, with its first row twice to keep the length.
    earlier = windows.index_select(axis, (torch.arange(windows.shape[axis]) - 1).clamp(min=0))
    forecast = attempt(model, earlier, indices)
    if isinstance(forecast, Tensor) and 2 * (forecast - last).square().mean() < errors[-1]:
        raise _unclear("the next row", "--forecast (forecast=True)", axis)
    if model.about.is_detector and last[0].numel() == 1 and errors[-1] > last.var():
        raise _unclear("a score", "--option returns_score=true (returns_score=True)", axis)
    return -1


def _unclear(what: str, option: str, axis: int) -> UnclearOutput:
    return UnclearOutput(
        f"The model returns one row for each window, which looks more like {what} than like the "
        f"last row. If it is, give {option}. If it is the last row, give "
        f"--option 'row=[{axis},-1]' (row=({axis}, -1))."
    )


def _runs_twice(model: Autoencoder, rows: Tensor) -> bool:
    """Try two sizes of batch, since a convolution may take a batch's axis for the channels."""
    return runs(model, rows) and runs(model, rows, 3)


def _takes(model: Autoencoder, rows: Tensor, size: int) -> bool:
    """Whether the model takes a batch of `size`, and not as the channels of one input."""
    batch = rows[torch.zeros(size, dtype=torch.long)]
    output = attempt(model, batch, [0] * size)
    if isinstance(output, Exception) or model.hints.form is None:
        return isinstance(output, Tensor)
    batch[1:] += 0.5
    return start_alike(output, attempt(model, batch, [0] * size))

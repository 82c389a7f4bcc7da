"""Fit the user's model to the user's data, by trying it on a few inputs."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.data.samples import fit, to_channels
from alma.errors import AlmaError, first_line
from alma.loading.ranges import with_checked_range
from alma.loading.trials import attempt, runs
from alma.model import Autoencoder
from alma.model.assembly import argument_names
from alma.model.feeding import FORMS, has_rows
from alma.model.padding import least_multiple
from alma.model.state import borrowed, evaluating, is_unbuilt, seeded
from alma.results.wording import OWN_ARGUMENTS

_USUAL_BATCHES = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100, 128, 256)
_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 96, 128, 224, 256)
_SIDES = sorted({*_USUAL_SIDES, *range(4, 128, 2), 160, 192})
_MOST_TRIAL_VALUES = 2**22
_TRIAL_SIDE = 64


def fitted(model: Autoencoder, samples: Samples, limited: bool = False) -> Autoencoder:
    """Return `model` as it must be called for `samples`. The one given is left as it is.

    `limited` says that the samples are only the first of the data.
    """
    model = _with_checked_arguments(model, len(samples), limited)
    if samples.own_size:
        model = for_any_size(model, samples)
        if samples.mixed or (model.hints.multiple and min(samples.shape[1:]) > _TRIAL_SIDE):
            samples = samples.resized((_TRIAL_SIDE, _TRIAL_SIDE))
    indices = [0, len(samples) // 2]
    rows = samples.take(indices)
    if is_unbuilt(model.module):
        model = _built(model, rows)
    if model.hints.encoder_only:  # its decoder may take minutes
        return model
    with _borrowing(model, rows):
        output = attempt(model, rows, indices)
        if isinstance(output, Exception):
            model = _fed_otherwise(model, samples, rows, output)
            output = attempt(model, rows, indices)
        if isinstance(output, Exception):
            raise _failure(model, rows, output, samples.are_pictures) from output
        if model.hints.batch is None and not _takes_one(model, rows, indices, output):
            model = _with_batch(model, "several" if runs(model, rows, 3) else 2)
        return with_checked_range(model, samples, indices, output)


def accepts(model: Autoencoder, samples: Samples) -> bool:
    """Whether `fitted` would find a way to give the model these samples."""
    rows = samples.take([0, 0])
    if is_unbuilt(model.module):
        return True
    with _borrowing(model, rows):
        output = attempt(model, rows, [0, 0])
        return isinstance(output, Tensor) or any(_other_ways(model, samples, rows, output))


def for_any_size(model: Autoencoder, samples: Samples) -> Autoencoder:
    """Return a fully convolutional model that pads any picture as it needs, and crops it back."""
    picture = samples.take([0])
    if is_unbuilt(model.module):
        model = _built(model, picture)
    if model.hints.multiple:
        return model
    with _borrowing(model, picture):
        multiple = least_multiple(lambda *size: runs(model, fit(picture, size), 2))
        if multiple is None and not samples.mixed and accepts(model, samples):
            return model
    if multiple is None:
        raise AlmaError(
            "The model does not take pictures of any size, as a fully convolutional one would. "
            "Give the size that it was built for, with --size."
        )
    if multiple == 1:
        return model.changed(multiple=1)
    note = f"Pictures are padded with their edges to multiples of {multiple}, and cropped back."
    return model.changed(multiple=multiple).described(note)


def _borrowing(model: Autoencoder, rows: Tensor) -> AbstractContextManager[Any]:
    return borrowed(model.module, model.placement()[0] or rows.device)


def require_arguments(model: Autoencoder) -> None:
    """Refuse `arguments` whose names are not those that the model takes."""
    taken = argument_names(model.module)
    if missing := [
        name for name, needed in taken.items() if needed and name not in model.arguments
    ]:
        example = ", ".join(f'"{name}": {name}s' for name in missing)
        raise AlmaError(
            f"The model also takes {' and '.join(missing)}. Give a tensor with one row for each "
            f"input, in the data's order: alma.Autoencoder(model, arguments={{{example}}}). "
            "For a command, return that from the factory."
        )
    for name in model.arguments:
        if name not in taken and "**" not in taken:
            raise AlmaError(
                f"The model takes no argument {name!r}. "
                f"Beside its input it takes: {', '.join(taken) or 'nothing'}."
            )


def _with_checked_arguments(model: Autoencoder, count: int, limited: bool) -> Autoencoder:
    require_arguments(model)
    own = {name: value for name, value in model.arguments.items() if has_rows(value)}
    if own and (note := f"{OWN_ARGUMENTS} {' and '.join(own)}.") not in model.about.notes:
        model = model.changed().described(note)
    for name, value in own.items():
        if len(value) == count:
            continue
        counts = f"The argument {name!r} has {len(value):,} rows, and the data {count:,} inputs."
        if len(value) < count:
            raise AlmaError(f"{counts} Give one row for each input.")
        if not limited:
            warning = f"{counts} Its first rows were used; check that they are these inputs' own."
            model = model.changed().described(warnings=(*model.about.warnings, warning))
    return model


def _built(model: Autoencoder, rows: Tensor) -> Autoencoder:
    """Give the lazy layers of a copy their first call."""
    unbuilt: Any = filter(
        torch.nn.parameter.is_lazy, model.module.buffers()
    )  # they cannot be copied
    empty = {
        id(buffer): type(buffer)(device=buffer.device, dtype=buffer.dtype) for buffer in unbuilt
    }
    with seeded(0, model.placement()[0]):
        own = model.changed(copy.deepcopy(model.module, empty))
        with evaluating(own.module):
            output = attempt(own, rows, [0] * len(rows))
    if is_unbuilt(own.module):
        cause = f" ({first_line(output)})" if isinstance(output, Exception) else ""
        raise AlmaError(
            f"The model has lazy layers that a call did not build{cause}. Load its weights."
        )
    warning = "The model's lazy layers had no weights, so they are random. Load some (--weights)."
    return own.described(warnings=(*model.about.warnings, warning))


def _takes_one(model: Autoencoder, rows: Tensor, indices: Sequence[int], output: Tensor) -> bool:
    """Whether an input alone gives what it gives in a batch. A careless `squeeze` may not."""
    alone = attempt(model, rows[:1], indices[:1])
    if isinstance(alone, Exception) or alone.isnan().any() > output[:1].isnan().any():
        return False
    # A model whose rows affect one another, or that has noise of its own, is not careless.
    return _agree(alone, output) or not _agree(
        attempt(model, rows[[0] * 3], [indices[0]] * 3), output
    )


def _agree(first: Tensor | Exception, second: Tensor | Exception) -> bool:
    """Whether two outputs begin with the same row."""
    if isinstance(first, Exception) or isinstance(second, Exception):
        return False
    return torch.allclose(first[:1], second[:1], rtol=1e-3, atol=1e-3, equal_nan=True)


def _with_batch(model: Autoencoder, size: Any) -> Autoencoder:
    if size == "several":
        return model.changed(batch=size).described("A lone input is given to it twice.")
    note = f"It takes only batches of {size}, so it is called for each in turn, with no taps."
    return model.changed(batch=size, latent=None, layers=None).described(note)


def _fed_otherwise(
    model: Autoencoder, samples: Samples, rows: Tensor, error: Exception
) -> Autoencoder:
    for other in _other_ways(model, samples, rows, error):
        return other
    raise _failure(model, rows, error, samples.are_pictures) from error


def _other_ways(
    model: Autoencoder, samples: Samples, rows: Tensor, error: Exception
) -> Iterator[Autoencoder]:
    """Yield the model with each form or batch size in which it takes `rows`."""
    shapes = {name: form.apply(rows).shape for name, form in FORMS.items() if rows.ndim > 1}
    if samples.table is not None:  # a window is turned round where it is read
        shapes.pop("channels last", None)
    formed = {
        name: model.changed(form=name).described(f"Each input is {FORMS[name].words}.")
        for name, shape in shapes.items()
        if model.hints.form is None and shape != rows.shape
    }
    # Two sizes of batch, since a convolution may take a batch's axis for the channels.
    yield from (other for other in formed.values() if runs(other, rows) and runs(other, rows, 3))
    if model.hints.batch is None:
        named = sorted({int(number) for number in re.findall(r"\b\d{1,4}\b", first_line(error))})
        for size in dict.fromkeys((*_USUAL_BATCHES, *named)):
            if size == 1 or 1 < size * rows[0].numel() <= _MOST_TRIAL_VALUES:
                ways = (model, *([formed["flat"]] if "flat" in formed else []))
                yield from (_with_batch(way, size) for way in ways if _takes(way, rows, size))


def _takes(model: Autoencoder, rows: Tensor, size: int) -> bool:
    """Whether the model takes a batch of `size`, and not as the channels of one input."""
    batch = rows[[0] * size]
    output = attempt(model, batch, [0] * size)
    if isinstance(output, Exception) or model.hints.form is None:
        return isinstance(output, Tensor)
    batch[1:] += 0.5
    return _agree(output, attempt(model, batch, [0] * size))


def _failure(model: Autoencoder, rows: Tensor, error: Exception, pictures: bool) -> AlmaError:
    """Show the model's own error, with a remedy only if that was seen to work."""
    if isinstance(error, AlmaError):
        cause = str(error)
    else:
        cause = f"The model failed on a batch of shape {tuple(rows.shape)} ({first_line(error)})."
    remedy = _remedy(model, rows) if pictures else None
    if remedy is None and not isinstance(error, AlmaError):
        return AlmaError(f"{cause} Make it run on a tensor of that shape.")
    return AlmaError(f"{cause} It runs with {remedy}." if remedy else cause)


def _remedy(model: Autoencoder, rows: Tensor) -> str | None:
    own, ways = rows.shape[1], (model, model.changed(form="flat"))
    sides = sorted(
        _SIDES, key=lambda side: (side not in _USUAL_SIDES, abs(side - min(rows.shape[2:])))
    )
    for side in (None, *sides):
        for channels in (own, 4 - own):
            trial = to_channels(rows if side is None else fit(rows, (side, side)), channels)
            if (side or channels != own) and any(runs(way, trial) for way in ways):
                flags = [f"--size {side}"] if side else []
                return " ".join(flags + [f"--channels {channels}"] * (channels != own))
    return None

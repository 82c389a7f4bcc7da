"""Fit the user's model to the user's data, by trying it on a few inputs."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.data.samples import fit
from alma.errors import AlmaError, first_line
from alma.loading.attempts import attempt, mixes, runs, start_alike
from alma.loading.calling import other_ways, with_batch, with_forecast, with_time_first
from alma.loading.ranges import with_checked_range
from alma.loading.remedies import failure
from alma.model import Autoencoder
from alma.model.assembly import argument_names
from alma.model.feeding import has_rows
from alma.model.padding import least_multiple
from alma.model.restore import borrowed, evaluating, is_unbuilt, seeded
from alma.model.returns import NoReconstruction
from alma.model.served import Closed, Served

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
        if model.hints.forecast and model.hints.row is None:
            model = with_forecast(model, samples, rows)
        given, output = model, attempt(model, rows, indices)
        if isinstance(output, Exception):
            model = next(other_ways(model, samples, rows, output), model)
            output = output if model is given else attempt(model, rows, indices)
        if isinstance(output, Exception):
            raise failure(model, rows, output, samples.are_pictures) from output
        if rows.ndim == 3 and mixes(model, rows):
            model = with_time_first(given, samples, rows) or model
            output = attempt(model, rows, indices)
            assert isinstance(output, Tensor)
        if model.hints.batch is None and not _takes_one(model, rows, indices, output):
            model = with_batch(model, "several" if runs(model, rows, 3) else 2)
        model = with_checked_range(model, samples, indices, output)
        return _with_checked_form(model, samples) if model.is_served else model


def _with_checked_form(model: Autoencoder, samples: Samples) -> Autoencoder:
    """Compare the model's PyTorch form with what is served, on inputs as it really gets them."""
    assert isinstance(model.module, Served)
    rows = samples.probe()
    if isinstance(model.hints.batch, int):
        rows = rows[torch.arange(model.hints.batch) % len(rows)]
    checked = model.module.checked(model.as_it_reads(rows))
    names: dict[str, Any] = {"latent": None, "layers": None, "surrogates": None}
    changed = model.changed(checked.module, **names if isinstance(checked.module, Closed) else {})
    warnings = (*model.about.warnings, *checked.warnings)
    return changed.described(*checked.notes, warnings=warnings)


def accepts(model: Autoencoder, samples: Samples) -> bool:
    """Whether `fitted` would find a way to give the model these samples."""
    rows = samples.take([0, 0])
    if is_unbuilt(model.module):
        return True
    with _borrowing(model, rows):
        output = attempt(model, rows, [0, 0])
        return isinstance(output, Tensor) or any(other_ways(model, samples, rows, output))


def for_any_size(model: Autoencoder, samples: Samples) -> Autoencoder:
    """Return a fully convolutional model that pads any picture as it needs, and crops it back."""
    picture = samples.take([0])
    if is_unbuilt(model.module):
        model = _built(model, picture)
    if model.hints.multiple:
        return model
    with _borrowing(model, picture):
        small = fit(picture, (_TRIAL_SIDE, _TRIAL_SIDE))
        error = attempt(model, small, [0])
        if isinstance(error, NoReconstruction) and error.has_a_vector_each(1):
            raise failure(model, small, error, samples.are_pictures)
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
    if (
        own
        and (note := f"Each input was given its own row of {' and '.join(own)}.")
        not in model.about.notes
    ):
        model = model.changed().described(note)
    for name, value in own.items():
        if len(value) < count or (len(value) > count and not limited):
            raise AlmaError(
                f"The argument {name!r} has {len(value):,} rows, and the data {count:,} inputs. "
                "Give one row for each input."
            )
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
    return start_alike(alone, output) or not start_alike(
        attempt(model, rows[[0] * 3], [indices[0]] * 3), output
    )

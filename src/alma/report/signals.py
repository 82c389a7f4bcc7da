"""Single inputs that are not pictures: as line plots, as readings and as sounds."""

import io
import wave
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from torch import Tensor

from alma.report import charts
from alma.report.page import Panel, data_uri
from alma.results.summary import Column, Summary

PARTS = ("original", "attacked", "original_output", "attacked_output")
_MOST_POINTS = 600
_MOST_READINGS = 6
_MOST_HEARD = 2
_MOST_SECONDS = 10


class Reading(NamedTuple):
    """One column of one row, in the table's own units."""

    name: str
    original: float
    attacked: float
    original_output: float
    attacked_output: float


def readings(examples: Mapping[str, Tensor], row: int, columns: Sequence[Column]) -> list[Reading]:
    """Return the columns that changed most."""
    values = torch.stack([examples[part][row] for part in PARTS], 1).double()
    changes = (values[:, 1] - values[:, 0]).abs()
    # Many columns tie at eps. Of those, show the ones that the model reconstructed worst.
    errors = torch.maximum((values[:, 2] - values[:, 0]).abs(), (values[:, 3] - values[:, 1]).abs())
    order = (changes * (1 + errors.nan_to_num(0, 0))).argsort(descending=True, stable=True)
    return [
        Reading(columns[at].name, *(values[at] * columns[at].std + columns[at].mean).tolist())
        for at in order[:_MOST_READINGS].tolist()
        if changes[at] > 0
    ]


def plots(examples: Mapping[str, Tensor], row: int, summary: Summary | None) -> list[Panel]:
    """Plot one channel against time, and the same one in every panel."""
    axis, columns = (summary.column_axis, summary.columns) if summary else (None, ())
    shapes = [examples[part][row].shape for part in ("original", "original_output")]
    if shapes[0] != shapes[1]:  # the output is one row, and so shows which axis is the columns'
        axis = int(shapes[0][1] == shapes[1][1])
    original, attacked, before, after = (_by_channel(examples[p][row], axis) for p in PARTS)
    moved = sum(
        (b - a).nan_to_num(0, 0, 0).norm(dim=1) for a, b in ((original, attacked), (before, after))
    )
    channel = int(torch.as_tensor(moved).argmax())
    column = columns[channel] if len(columns) == len(original) else Column(f"channel {channel}")
    name = f", {column.name}" if len(original) > 1 else ""
    original, attacked, before, after = (
        values[channel].double() * column.std + column.mean
        for values in (original, attacked, before, after)
    )
    step = 1 / summary.sample_rate if summary and summary.sample_rate else 1
    panels = [
        _lines(f"Input{name}", original, attacked, step),
        _lines(f"Reconstruction{name}", before, after, step),
        _lines(f"Change to the input{name}", torch.zeros_like(original), attacked - original, step),
    ]
    if "flipped" in examples:
        flips = examples["flipped"][row].flatten()
        panels[2] = _lines("Flipped tokens, at 1", torch.zeros_like(flips), flips, step)
    return panels


def _by_channel(values: Tensor, column_axis: int | None) -> Tensor:
    """Return channels × time. Where the columns' axis is unknown, time is the longest."""
    time = max(range(values.ndim), key=lambda axis: values.shape[axis])
    if values.ndim == 2 and column_axis is not None:
        time = 1 - column_axis % 2
    return values.movedim(time, -1).reshape(-1, values.shape[time])


def _lines(caption: str, clean: Tensor, attacked: Tensor, step: float) -> Panel:
    figure, axes = charts.new_chart(3.6, 2.3)
    _draw(axes, clean, step, charts.NOISE, "original")
    _draw(axes, attacked, step, charts.ATTACK, "attacked")
    axes.set_xlabel("" if step == 1 else "seconds")
    figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside upper right")
    return Panel(caption, charts.embedded(figure))


def _draw(axes: Axes, values: Tensor, step: float, colour: str, label: str) -> None:
    stride = -(-len(values) // _MOST_POINTS)
    times = torch.arange(0, len(values), stride) * step
    if stride == 1:
        marker = "o" if len(values) == 1 else ""  # as of a model that returns one row
        axes.plot(times, values, color=colour, label=label, lw=1.2, marker=marker)
        return
    # Every so-manieth value of a fast wave would draw a slow one that is not there.
    low, high = torch.stack([torch.stack(part.aminmax()) for part in values.split(stride)], 1)
    axes.fill_between(times, low, high, color=colour, label=label, alpha=0.55, lw=0.6)


def sounds(examples: Mapping[str, Tensor], row: int, sample_rate: int) -> list[Panel]:
    """Return a case's four sounds as WAV files, all scaled alike so that none clips."""
    if row >= _MOST_HEARD:
        return []
    heard = [
        _by_channel(examples[part][row], None)[:2, : _MOST_SECONDS * sample_rate] for part in PARTS
    ]
    heard = [sound.float().nan_to_num(0, 0, 0) for sound in heard]
    peak = max(1.0, *(float(sound.abs().max()) for sound in heard))
    captions = ("Original", "Attacked", "Original’s output", "Attacked output")
    return [
        Panel(caption, data_uri(_wav(sound / peak, sample_rate), "wav", "audio"))
        for caption, sound in zip(captions, heard, strict=True)
    ]


def _wav(sound: Tensor, sample_rate: int) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(sound), 2, sample_rate, 0, "NONE", ""))
        file.writeframes((sound.T * 32767).round().short().contiguous().numpy().tobytes())
    return content.getvalue()

"""Show an array as lines: one channel against time, and the same one in every panel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from alma import drawing
from alma.data.examples import Examples
from alma.data.kind import Kind, Shown
from alma.data.table.scaled_column import Column
from alma.drawing import Panel

_MOST_POINTS = 600


@dataclass(frozen=True)
class Arrays(Kind):
    column_axis: int | None = None
    columns: Sequence[Column] = ()
    sample_rate: int | None = None

    def show(self, examples: Examples, row: int) -> Shown:
        parts = [by_channel(part, self._axis(examples)) for part in examples.case(row)]
        moved = _length(parts[1] - parts[0]) + _length(parts[3] - parts[2])
        channel = int(moved.argmax())
        column = Column(f"channel {channel}")
        if len(self.columns) == len(moved):
            column = self.columns[channel]
        name = f", {column.name}" if len(moved) > 1 else ""
        original, attacked, before, after = (
            values[channel].double() * column.std + column.mean for values in parts
        )
        step = 1 / (self.sample_rate or 1)
        caption, last = f"Change to the input{name}", attacked - original
        if "flipped" in examples.details:
            caption, last = "Flipped tokens, at 1", examples.details["flipped"][row].flatten()
        panels = [
            _lines(f"Input{name}", original, attacked, step),
            replace(_lines(f"Reconstruction{name}", before, after, step), of_output=True),
            _lines(caption, torch.zeros_like(last), last, step),
        ]
        return Shown(panels)

    def _axis(self, examples: Examples) -> int | None:
        given, returned = examples.original.shape, examples.original_output.shape
        if given == returned:
            return self.column_axis
        return int(given[2] == returned[2])  # the output is one row, which has every column


def _length(difference: Tensor) -> Tensor:
    return difference.nan_to_num(0, 0, 0).norm(dim=1)


def by_channel(values: Tensor, column_axis: int | None) -> Tensor:
    """Return channels × time. Where the columns' axis is unknown, time is the longest."""
    time = max(range(values.ndim), key=lambda axis: values.shape[axis])
    if values.ndim == 2 and column_axis is not None:
        time = 1 - column_axis % 2
    return values.movedim(time, -1).reshape(-1, values.shape[time])


def _lines(caption: str, clean: Tensor, attacked: Tensor, step: float) -> Panel:
    figure, axes = drawing.new_chart(3.6, 2.3)
    _draw(axes, clean, step, drawing.NOISE, "original")
    _draw(axes, attacked, step, drawing.ATTACK, "attacked")
    axes.set_xlabel("" if step == 1 else "seconds")
    figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside upper right")
    return Panel(caption, drawing.embedded(figure))


def _draw(axes: Any, values: Tensor, step: float, colour: str, label: str) -> None:
    stride = -(-len(values) // _MOST_POINTS)
    times = torch.arange(0, len(values), stride) * step
    if stride == 1:
        marker = "o" if len(values) == 1 else ""  # as of a model that returns one row
        axes.plot(times, values, color=colour, label=label, lw=1.2, marker=marker)
        return
    # Every so-manieth value of a fast wave would draw a slow one that is not there.
    low, high = torch.stack([torch.stack(part.aminmax()) for part in values.split(stride)], 1)
    axes.fill_between(times, low, high, color=colour, label=label, alpha=0.55, lw=0.6)

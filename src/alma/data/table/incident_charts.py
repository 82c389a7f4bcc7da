"""Show an incident: its sensors and its score over time, before and after the attack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from alma import drawing
from alma.data.examples import Examples
from alma.data.kind import Kind, Shown
from alma.data.table.scaled_column import Column
from alma.text import printable

if TYPE_CHECKING:
    from alma.data.table.incidents import IncidentTable

_POINTS = 600
_SENSORS = 3


def thinned(
    table: "IncidentTable",
    indices: Sequence[int],
    clean: Tensor,
    attacked: Tensor,
    clean_series: Tensor,
    series: Tensor,
    threshold: float,
) -> Examples:
    """Keep a fixed number of points of each incident. The series take the outputs' place."""
    cases = []
    for row, index in enumerate(indices):
        sensors = [
            (part[row].mT if table.has_time_last else part[row]) for part in (clean, attacked)
        ]
        places = _spaced(len(sensors[0]))
        first, last = table.watched[index]
        windows = _spaced(last + 1 - first)
        peaks = [_peaks(part[row, : last + 1 - first], windows) for part in (clean_series, series)]
        ends = table.starts[first + windows] + (table.window or 1) - 1
        details = {
            "rows": torch.as_tensor(table.rows_of([index])[0, places] + 1)[None],
            "score_rows": torch.as_tensor(table.order[ends] + 1)[None],
            "threshold": torch.tensor([threshold]),
        }
        parts = [*(part[places] for part in sensors), *peaks]
        cases.append(
            Examples(parts[0][None], parts[1][None], parts[2][None], parts[3][None], details)
        )
    return Examples.joined(cases)


def _spaced(count: int) -> np.ndarray:
    return np.arange(_POINTS) * count // _POINTS


def _peaks(series: Tensor, firsts: np.ndarray) -> Tensor:
    """Keep the highest value from each point to the next, so that no alarm is lost."""
    return torch.as_tensor(np.maximum.reduceat(series.cpu().numpy(), firsts))


@dataclass(frozen=True)
class Incidents(Kind):
    columns: Sequence[Column]
    noun: str = "incidents"
    value = "reading"
    column = "sensors"
    is_for_the_senses = True
    footnote = (
        "The sensors that matter most to the change, in the table’s own units. Each eps has the "
        "whole table in tables/EE/attacked.csv."
    )

    def show(self, examples: Examples, row: int) -> Shown:
        original, attacked, before, after = (part.double() for part in examples.case(row))
        rows, score_rows = examples.details["rows"][row], examples.details["score_rows"][row]
        # Many sensors move by all of eps. Those that move one way throughout carry the fault.
        change = attacked - original
        merit = change.mean(0).abs() + 0.1 * change.abs().mean(0)
        shown = [int(c) for c in merit.argsort(descending=True)[:_SENSORS] if merit[c] > 0]
        figure, charts = drawing.stacked_charts([1.6] + [1.0] * len(shown))
        _draw_scores(
            charts[0], score_rows, before, after, float(examples.details["threshold"][row])
        )
        for axes, place in zip(charts[1:], shown, strict=True):
            column = self.columns[place]
            for values, colour in ((original, drawing.NOISE), (attacked, drawing.ATTACK)):
                axes.plot(rows, values[:, place] * column.std + column.mean, color=colour, lw=0.9)
            axes.set_title(printable(column.name), loc="left", fontsize=9, parse_math=False)
            axes.ticklabel_format(axis="y", useOffset=False)
        charts[-1].set_xlabel("row of the table")
        charts[-1].ticklabel_format(axis="x", useOffset=False, style="plain")
        figure.legend(frameon=False, fontsize=9, ncols=5, loc="outside upper right")
        return Shown([drawing.Panel("The score and the sensors", drawing.embedded(figure))])

    def show_inputs(self, examples: Examples, row: int) -> Shown:
        return self.show(examples, row)


def _draw_scores(axes: Any, rows: Tensor, before: Tensor, after: Tensor, threshold: float) -> None:
    marker = "o" if len(rows[before > -math.inf].unique()) == 1 else ""
    sides = (before, drawing.NOISE, "real", 0.97), (after, drawing.ATTACK, "attacked", 0.9)
    for series, colour, name, height in sides:
        values = series.where(series.isfinite(), math.nan)
        axes.plot(rows, values, color=colour, lw=1.3, label=name, marker=marker)
        if len(alarms := rows[series > threshold].unique()):
            marks = {"ls": "", "marker": "|", "ms": 6, "transform": axes.get_xaxis_transform()}
            axes.plot(
                alarms, [height] * len(alarms), color=colour, label=f"alarms, {name}", **marks
            )
    axes.axhline(threshold, color=drawing.INK, lw=1, ls="--", label="threshold")
    axes.margins(y=0.22)
    axes.set_title("score", loc="left", fontsize=9)

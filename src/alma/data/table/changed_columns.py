"""Show a row of a table by the columns that changed most, and a window as lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from alma.data.array.line_plots import Arrays
from alma.data.examples import Examples
from alma.data.kind import Kind, Shown
from alma.data.table.scaled_column import Column

_MOST_SHOWN = 6
_FOOTNOTE = (
    "The columns that changed most, in the table’s own units. Each eps has the whole table in "
    "tables/EE/attacked.csv."
)


class ChangedColumn(NamedTuple):
    """One column of one row, in the table's own units."""

    name: str
    original: float
    attacked: float
    original_output: float
    attacked_output: float


@dataclass(frozen=True)
class Rows(Kind):
    columns: Sequence[Column]
    noun = "rows"
    footnote = _FOOTNOTE

    def show(self, examples: Examples, row: int) -> Shown:
        return Shown(columns=_most_changed(examples, row, self.columns))


class Windows(Arrays):
    noun = "windows"
    footnote = _FOOTNOTE


def _most_changed(examples: Examples, row: int, columns: Sequence[Column]) -> list[ChangedColumn]:
    values = torch.stack(examples.case(row), 1).double()
    changes = (values[:, 1] - values[:, 0]).abs()
    # Many columns tie at eps. Of those, show the ones that the model reconstructed worst.
    errors = torch.maximum((values[:, 2] - values[:, 0]).abs(), (values[:, 3] - values[:, 1]).abs())
    order = (changes * (1 + errors.nan_to_num(0, 0))).argsort(descending=True, stable=True)
    return [
        ChangedColumn(columns[at].name, *(values[at] * columns[at].std + columns[at].mean).tolist())
        for at in order[:_MOST_SHOWN].tolist()
        if changes[at] > 0
    ]

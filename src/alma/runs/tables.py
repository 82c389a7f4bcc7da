"""The user's table again, with the attacked values in their places."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from alma.data import Samples, Table
from alma.data.cells import NUMBER, with_points
from alma.results.wording import printable
from alma.store.files import writing

Batches = Iterable[tuple[Sequence[int], Tensor]]


def write_attacked(path: Path, samples: Samples, batches: Batches) -> None:
    """Write every row of the table, whole or not at all. `batches` come in rising order."""
    table = samples.table
    assert table is not None
    with writing(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_defused(pa.array(map(printable, table.header))).to_pylist())
        for number, (clean, values) in enumerate(_by_block(table, batches)):
            writer.writerows(_rows(table, table.spool.block(number), clean, values))


def _by_block(table: Table, batches: Batches) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the clean and the attacked values of each block of the table's rows."""
    changes = _changes(table, batches)
    change = next(changes, None)
    for first, end in itertools.pairwise(table.spool.firsts):
        clean = table.spool.values(slice(first, end))
        values = clean.copy()
        while change is not None:
            rows, attacked = change
            low, high = np.searchsorted(rows, [first, end])
            values[rows[low:high] - first] = attacked[low:high]
            if high < len(rows):
                break
            change = next(changes, None)
        yield clean, values


def _changes(table: Table, batches: Batches) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    last = -1
    for indices, attacked in batches:
        if len(indices):
            rows = table.rows_of(indices).ravel()
            if (np.diff(rows, prepend=last) <= 0).any():
                raise ValueError("The attacked inputs must come in the table's order.")
            last = rows[-1]
            yield rows, table.in_file_units(indices, attacked).reshape(len(rows), -1)


def _rows(table: Table, block: Any, clean: np.ndarray, values: np.ndarray) -> list[list[str]]:
    cells, read = block.values, ~np.isnan(clean[:, 0])
    places = block.offsets.to_numpy()[:-1, None] + np.array(table.places)
    inputs = with_points(cells.take(places[read].ravel()), table.decimal_mark)
    changed = (values != clean)[read].ravel()
    inputs = pc.replace_with_mask(
        inputs, pa.array(changed), pc.cast(pa.array(values[read].ravel()[changed]), pa.string())
    )
    is_other = np.ones(len(cells), bool)
    is_other[places[read]] = False
    order = np.empty(len(cells), np.int64)
    order[np.concatenate([places[read].ravel(), np.flatnonzero(is_other)])] = np.arange(len(cells))
    merged = pa.concat_arrays([inputs, _defused(cells.filter(is_other))]).take(order)
    return pa.ListArray.from_arrays(block.offsets, merged).to_pylist()


def _defused(cells: Any) -> Any:
    """Keep text from running as a formula. A negative number is none, and stays a number."""
    risky = pc.match_substring_regex(cells, r"^[\t\r]|^[\s\v\x1c-\x1f\x85\pZ]*[-=+@]")
    risky = pc.and_not(risky, pc.match_substring_regex(cells, NUMBER.pattern))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)

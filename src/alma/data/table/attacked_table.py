"""The user's table again, with the attacked values in their places."""

import csv
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from alma.atomic import writing
from alma.data import Samples, Table
from alma.data.table.cells import BOOLEAN_WORDS
from alma.text import FORMULA, HARMLESS, printable

Batches = Iterable[tuple[Sequence[int], Tensor]]


def write_attacked(path: Path, samples: Samples, batches: Batches) -> None:
    """Write every row of the table, whole or not at all."""
    table = samples.table
    assert table is not None
    with writing(path, "w", encoding=table.encoding, newline="") as file:
        writer = csv.writer(file, delimiter=table.separator)
        writer.writerow(_defused(pa.array(map(printable, table.header))).to_pylist())
        for number, (clean, values) in enumerate(_by_block(table, batches)):
            writer.writerows(_rows(table, table.spool.block(number), clean, values))


def _by_block(table: Table, batches: Batches) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the clean and the attacked values of each block of the table's rows."""
    shape, is_attacked = (len(table.spool), len(table.names)), np.zeros(len(table.spool), bool)
    # On disk, since the rows of one group may lie anywhere in the table.
    with tempfile.TemporaryFile() as file:
        file.truncate(math.prod(shape) * np.float64().itemsize)
        for indices, attacked in batches:
            rows = table.rows_of(indices).ravel()
            values = table.in_file_units(indices, attacked).reshape(len(rows), shape[1])
            np.memmap(file, np.float64, "r+", 0, shape)[rows], is_attacked[rows] = values, True
        for first, end in itertools.pairwise(table.spool.firsts):
            clean = table.spool.values(slice(first, end))
            stored = np.memmap(file, np.float64, "r", 0, shape)[first:end]
            yield clean, np.where(is_attacked[first:end, None], stored, clean)


def _rows(table: Table, block: Any, clean: np.ndarray, values: np.ndarray) -> list[list[str]]:
    """Return a block's rows. A value that did not change keeps its own spelling."""
    cells, read = block.values, ~np.isnan(clean[:, 0])
    places = block.offsets.to_numpy()[:-1][read, None] + np.array(table.places)
    limits = table.columns
    stays_boolean = (limits.increment == 1) & (limits.low >= 0) & (limits.high <= 1)
    # A column of words that may take other values is written in numbers throughout.
    in_words = np.array(table.worded) & (stays_boolean | (limits.tolerance == 0))
    in_numbers = np.array(table.worded) & ~in_words

    def by_cell(of_inputs: np.ndarray) -> np.ndarray:
        found = np.zeros(len(cells), of_inputs.dtype)
        found[places] = of_inputs
        return found

    changed = by_cell((values != clean)[read] | in_numbers)
    texts = pc.cast(pa.array(by_cell(values[read])[changed]), pa.string())
    texts = pc.replace_substring(texts, ".", table.decimal_mark)
    if in_words.any():
        texts = pc.if_else(by_cell(in_words)[changed], _worded(texts, cells.filter(changed)), texts)
    merged = pc.replace_with_mask(_defused(cells), pa.array(changed), texts)
    return pa.ListArray.from_arrays(block.offsets, merged).to_pylist()


def _worded(digits: Any, before: Any) -> Any:
    """Write 0 and 1 in the words, and the case, of the cells that they replace."""
    texts, lower = digits, pc.utf8_lower(pc.utf8_trim_whitespace(before))
    for words in BOOLEAN_WORDS:
        had_words = pc.is_in(lower, pa.array(words))
        for digit, word in zip("01", words, strict=True):
            cased = pc.if_else(pc.utf8_is_title(before), word.title(), word)
            cased = pc.if_else(pc.utf8_is_upper(before), word.upper(), cased)
            texts = pc.if_else(pc.and_(had_words, pc.equal(digits, digit)), cased, texts)
    return texts


def _defused(cells: Any) -> Any:
    """Do for many cells at once what `as_spreadsheet_text` does for one."""
    risky = pc.match_substring_regex(cells, FORMULA)
    risky = pc.and_not(risky, pc.match_substring_regex(cells, HARMLESS))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)

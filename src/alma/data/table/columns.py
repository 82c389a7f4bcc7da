"""Which columns of a table a model reads, how they are scaled, and how far each may move."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from alma.data.table.cells import complaint, decimal_mark, is_number, numbers
from alma.data.table.sheets import Sheet, key_of
from alma.data.table.table_sources import is_table, open_sheet
from alma.errors import AlmaError
from alma.notes import Caution, Note
from alma.text import listed

_DEFAULTS = {"mean": 0, "std": 1, "low": -np.inf, "high": np.inf, "increment": 0, "tolerance": 1}
_WORDS = ("direction", "category")
"""The headings whose cells are words."""
_HEADINGS = (*_DEFAULTS, *_WORDS)
_SIGNS = {"up": 1.0, "down": -1.0, "": 0.0}
_FINE_ENOUGH = 2**-20
"""A rounding of this share of a std is lost in the model's own float32."""


@dataclass(frozen=True)
class Columns:
    """One entry for each of the model's inputs, in the file's own units."""

    names: tuple[str, ...]
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    increment: np.ndarray
    tolerance: np.ndarray
    notes: tuple[Note, ...] = ()
    files: tuple[Path, ...] = ()
    direction: tuple[str, ...] = ()
    """Like `category`, a word or "" for each column, if the heading is there."""
    category: tuple[str, ...] = ()

    @classmethod
    def named(cls, names: Iterable[str], notes: Sequence[Note] = (), **given: Any) -> "Columns":
        names = tuple(names)
        plain: dict[str, Any] = {
            key: np.full(len(names), value, float) for key, value in _DEFAULTS.items()
        }
        return cls(names, **plain | given, notes=tuple(notes))

    def with_scaling(self, mean: np.ndarray, std: np.ndarray) -> "Columns":
        """Take the scaling of a model's own scaler."""
        if len(self.names) != len(mean):
            raise AlmaError(
                f"The model's scaler has {len(mean)} columns, and the data {len(self.names)}: "
                f"{listed(self.names)}. Name the model's with --columns, in its own order."
            )
        is_given = (self.mean != 0).any() or (self.std != 1).any()
        if is_given and not np.allclose([self.mean, self.std], [mean, std], rtol=1e-4, atol=0):
            raise AlmaError(
                "The model brings its own scaler, and --columns gives another. Remove mean and std "
                "from that file."
            )
        return replace(self, mean=mean, std=std)

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Return what the model gets for these values, whose last axis is the columns."""
        with np.errstate(over="ignore", invalid="ignore"):
            return ((values - self.mean) / self.std).astype(np.float32)

    @property
    def steps(self) -> np.ndarray:
        """The increments, with those that float64 itself sets on a column that hardly varies."""
        spacing = np.spacing(abs(self.mean))
        is_coarse = spacing > _FINE_ENOUGH * self.std
        return np.maximum(self.increment, np.where(is_coarse, spacing, 0))

    def limits(self) -> dict[str, Any]:
        """Return the threat's keywords that these columns set, in the model's units."""
        found: dict[str, Any] = {}
        if np.isfinite([self.low, self.high]).any():
            found["bounds"] = (np.stack([self.low, self.high]) - self.mean) / self.std
        if self.steps.any():
            found["increment"] = self.steps / self.std
        if (self.tolerance != 1).any():
            found["tolerance"] = self.tolerance
        if any(self.direction):
            found["only"] = np.array([_SIGNS[word] for word in self.direction])
        if any(self.category):
            found["category"] = self.category
        return found

    def places_in(self, sheet: Sheet) -> list[int]:
        alike = defaultdict(list)
        for place, name in enumerate(sheet.header):
            alike[key_of(name)].append(place)
        if missing := [name for name in self.names if key_of(name) not in alike]:
            raise AlmaError(
                f"{sheet.what} has no column {listed(missing, 12)}, which --columns names. "
                f"Its header has {listed(sheet.header)}. Make the names agree."
            )
        places: dict[int, None] = {}
        for name in self.names:
            near = alike[key_of(name)]
            place, *others = [place for place in near if sheet.header[place] == name] or near
            if others or place in places:
                where = f"The header of {sheet.what}" if others else "--columns"
                raise AlmaError(f"{where} names {name!r} twice. Rename or remove one.")
            places[place] = None
        return list(places)


def read_columns(source: Any, decimal: str | None) -> Columns:
    """Read a path, a DataFrame or a list of names."""
    if isinstance(source, str | os.PathLike) or is_table(source):
        columns = _described(open_sheet(source, ["column", *_HEADINGS]), decimal)
    elif isinstance(source, Iterable) and not isinstance(source, dict | set):
        columns = Columns.named(str(name).strip() for name in source)
    else:
        raise AlmaError("columns must be a path, a DataFrame or a list of names.")
    if not columns.names:
        raise AlmaError("--columns names no column. List the model's inputs, in its order.")
    return columns


def _described(sheet: Sheet, decimal: str | None) -> Columns:
    keys = [key_of(name) for name in sheet.header]
    if any(keys.count(key) > 1 for key in _HEADINGS) or keys.count("column") != 1:
        raise AlmaError(
            f"{sheet.what} has the header {listed(sheet.header, 12)}. For --columns, give it "
            f"column, and any of {', '.join(_HEADINGS)}, once each."
        )
    blocks = list(sheet.blocks())
    rows = [row for block in blocks for row in block.cells.to_pylist()]
    # A number that is stored as one is spelled with a point, as between commas.
    is_typed = any(b.numbers is not None and np.isfinite(b.numbers).any() for b in blocks)
    separator = "," if is_typed else sheet.separator
    for number, row in enumerate(rows, 1):
        if len(row) != len(keys) or not row[keys.index("column")].strip():
            raise AlmaError(
                f"Row {number} of {sheet.what} is {listed(row, 8)}. Give it a column's name, "
                f"and {len(keys)} cells in all as the header has, even if some are empty."
            )
    cells = {key: [row[place].strip() for row in rows] for place, key in enumerate(keys)}
    names, unknown = cells.pop("column"), [key for key in cells if key and key not in _HEADINGS]
    # A misspelt "std" or "high" must not pass as a remark.
    if misspelt := [key for key in unknown if any(map(is_number, cells[key]))]:
        raise AlmaError(
            f"{sheet.what} has numbers under {listed(misspelt)}, which alma does not know. "
            f"Remove that, or rename it to one of {', '.join(_HEADINGS)}."
        )
    if unknown:
        sheet.notes.append(
            Note.of(Caution.UNKNOWN_HEADINGS, file=sheet.what, headings=listed(unknown))
        )
    texts = {key: cells[key] for key in _DEFAULTS if key in cells}
    for key in ("mean", "std"):  # which, unlike a limit, people give for all columns or for none
        blank = [name for name, cell in zip(names, texts.get(key, ()), strict=False) if not cell]
        if blank:
            facts = {"heading": key, "columns": listed(blank), "default": _DEFAULTS[key]}
            sheet.notes.append(Note.of(Caution.BLANK_SCALING, **facts))
    every = pa.array([cell for column in texts.values() for cell in column], pa.string())
    mark = decimal_mark(sheet.what, [every], separator, decimal)
    given = {key: _values(sheet.what, key, names, texts[key], mark) for key in texts}
    given["direction"] = _directions(sheet.what, names, cells.get("direction", []))
    given["category"] = tuple(cells.get("category", ()))
    columns = Columns.named(names, sheet.notes, **given)
    _check(sheet.what, columns)
    return replace(columns, files=tuple(sheet.files))


def _directions(what: str, names: list[str], cells: list[str]) -> tuple[str, ...]:
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if cell.lower() not in _SIGNS:
            raise AlmaError(
                f"In row {number} of {what}, the direction of {name!r} is {cell!r}. "
                "Give up or down, or leave the cell empty."
            )
    return tuple(cell.lower() for cell in cells)


def _values(what: str, key: str, names: list[str], cells: list[str], mark: str) -> Any:
    values = numbers(pa.array(cells, pa.string()), mark)
    for name, cell, value in zip(names, cells, values, strict=True):
        if cell and np.isnan(value):
            raise AlmaError(
                f"In {what}, the {key} of {name!r} {complaint(cell, mark)}. "
                "Give a number, or leave the cell empty."
            )
    return np.where(np.isnan(values), _DEFAULTS[key], values)


def _check(what: str, c: Columns) -> None:
    if (c.std == 0).any():
        raise AlmaError(
            f"In {what}, {c.names[(c.std == 0).argmax()]!r} has a std of 0. Give the number that "
            "your own scaler divides this column by, which differs between libraries: "
            "scikit-learn's is its scale_, and PyOD's autoencoders add 1e-8 to every std."
        )
    rules = {
        "a finite mean": np.isfinite(c.mean),
        "a finite std above 0": np.isfinite(c.std) & (c.std > 0),
        "a low that is at most its high": (c.low <= c.high) & (c.low < np.inf) & (c.high > -np.inf),
        "a finite increment, 0 or more": np.isfinite(c.increment) & (c.increment >= 0),
        "a finite tolerance, 0 or more": np.isfinite(c.tolerance) & (c.tolerance >= 0),
    }
    for rule, holds in rules.items():
        if not holds.all():
            raise AlmaError(f"In {what}, {c.names[holds.argmin()]!r} needs {rule}. Correct it.")

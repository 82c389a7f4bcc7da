"""Read the time of a table's rows, where it has a column for that."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np

from alma.data.table.cells import is_number
from alma.data.table.table import Table


def times_of(table: Table, rows: np.ndarray) -> list[str]:
    """Return the rows' times as the table spells them, or empty texts."""
    places = [place for place in table.label_places() if place != table.group_place]
    (first,) = table.cells(table.order[:1], places)
    dated = [p for p, cell in zip(places, first, strict=True) if _moment(cell) is not None]
    named = [p for p in places if re.search("time|date", table.header[p], re.IGNORECASE)]
    if not (dated or named):
        return [""] * len(rows)
    return [cells[0].strip() for cells in table.cells(rows, (dated or named)[:1])]


def seconds_between(earlier: str, later: str) -> float | None:
    """Only times as ISO 8601 writes them are read. In 04/07/16, either part may be the day."""
    first, second = _moment(earlier), _moment(later)
    if first is None or second is None or (first.tzinfo is None) != (second.tzinfo is None):
        return None
    return (second - first).total_seconds()


def _moment(text: str) -> datetime | None:
    with suppress(ValueError):
        return None if is_number(text) else datetime.fromisoformat(text.strip())
    return None

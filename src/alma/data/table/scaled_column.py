"""One column's name and scaling, as a report needs them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    """A table's column. The model gets (value − mean) / std."""

    name: str
    mean: float = 0.0
    std: float = 1.0

"""The names of an input's columns, and how the model's values relate to the file's."""

from typing import NamedTuple

from torch import Tensor


class Units(NamedTuple):
    """The model gets (value − mean) / std."""

    names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def plain(cls, width: int) -> "Units":
        """Return those of an array, which is not scaled and has only numbers for its columns."""
        names = tuple(f"x[{column}]" for column in range(width))
        return cls(names, (0.0,) * width, (1.0,) * width)


def as_rows(batch: Tensor, axis: int) -> Tensor:
    """Return batch × time × columns, where `axis` holds the columns. A row's time has length 1."""
    return batch.movedim(axis, -1).reshape(len(batch), -1, batch.shape[axis])


def shaped_like(rows: Tensor, batch: Tensor, axis: int) -> Tensor:
    """Undo `as_rows`."""
    return rows.reshape(batch.movedim(axis, -1).shape).movedim(-1, axis)

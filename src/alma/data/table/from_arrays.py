"""Read an array as a table, for a model that comes with a scaler for its columns."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from alma.errors import AlmaError


def as_table(source: Any, names: tuple[str, ...], count: int) -> tuple[Any, int | None]:
    """Return an Arrow table, and the length of the windows if the array has three axes."""
    import pyarrow as pa  # which is slow to import

    from alma.data.array.array_files import map_array_file

    if isinstance(source, str | os.PathLike):
        source = map_array_file(Path(source).expanduser(), None)[0]()
    if isinstance(source, Tensor):
        source = source.detach().cpu().double()
    values = np.asarray(source)
    if values.dtype.kind not in "biuf" or values.ndim not in (2, 3) or values.shape[-1] != count:
        raise AlmaError(
            f"The model's scaler has {count} columns, and the data has the shape {values.shape}. "
            "Give a table, or an array of numbers whose last axis is those columns."
        )
    rows = values.reshape(-1, count).astype(np.float64)
    names = names or tuple(f"column {number}" for number in range(count))
    window = values.shape[1] if values.ndim == 3 else None
    return pa.table(dict(zip(names, rows.T, strict=True))), window

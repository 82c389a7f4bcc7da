"""The study's units of work. Each is measured once and kept, so that a killed study resumes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alma.atomic import write_bytes

FOLDER = Path("runs/replication")
SEEDS = (0, 1, 2)
BySeed = NDArray[np.float64]


@dataclass(frozen=True)
class Cell:
    """A call of `function`, whose result is kept as JSON under the names of its arguments."""

    function: Callable[..., Any]
    arguments: tuple[str | int, ...]

    @property
    def path(self) -> Path:
        name = "_".join(map(str, self.arguments)).replace(" ", "-")
        return FOLDER / self.function.__name__ / f"{name}.json"

    def result(self) -> Any:
        if not self.path.exists():
            write_bytes(self.path, json.dumps(self.function(*self.arguments)).encode())
        return json.loads(self.path.read_text())


def by_seed(figure: str, function: Callable[..., Any], *arguments: str | int) -> BySeed:
    """Return one figure of the cells whose last argument is the seed."""
    return np.array([Cell(function, (*arguments, seed)).result()[figure] for seed in SEEDS])

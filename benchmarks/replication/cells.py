"""The study's units of work. Each is measured once and kept, so that a killed study resumes."""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context, parent_process
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from alma.atomic import write_bytes

FOLDER = Path("runs/replication")
SEEDS = (0, 1, 2)
WORKERS = 2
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


def _start_worker() -> None:
    """A worker that outlived a killed study would write to the same files as the resumed one."""

    def end_with_parent() -> None:
        parent_process().join()
        os._exit(1)

    torch.set_num_threads(1)
    threading.Thread(target=end_with_parent, daemon=True).start()


def measure(cells: list[Cell]) -> None:
    missing = [cell for cell in cells if not cell.path.exists()]
    with ProcessPoolExecutor(WORKERS, get_context("spawn"), _start_worker) as pool:
        for done, _ in enumerate(pool.map(Cell.result, missing), 1):
            print(f"{done} of {len(missing)}: {missing[done - 1].path}", flush=True)

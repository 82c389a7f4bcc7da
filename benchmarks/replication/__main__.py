"""Measure what is still missing under runs/replication, and write the tables and figures there.

Usage: python -m benchmarks.replication
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from benchmarks.replication import equal_work, material, mechanism, protocol
from benchmarks.replication.cells import Cell

WORKERS = 2


def measure(cells: list[Cell]) -> None:
    missing = [cell for cell in cells if not cell.path.exists()]
    with ProcessPoolExecutor(WORKERS, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for done, _ in enumerate(pool.map(Cell.result, missing), 1):
            print(f"{done} of {len(missing)}: {missing[done - 1].path}", flush=True)


if __name__ == "__main__":
    measure(material.cells())
    measure(equal_work.shares())
    measure(equal_work.cells() + protocol.cells() + mechanism.cells())

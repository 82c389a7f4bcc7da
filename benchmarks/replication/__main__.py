"""Measure what is still missing under runs/replication, and write the tables and figures there.

Usage: python -m benchmarks.replication
"""

import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context, parent_process

import torch

from alma import drawing
from alma.atomic import write_bytes
from benchmarks.replication import equal_work, figures, material, mechanism, protocol, tables
from benchmarks.replication.cells import FOLDER, Cell
from benchmarks.timing import SHARED

WORKERS = 2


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


def report() -> None:
    text = "\n".join(f"## {t.__name__}\n\n{tables.markdown(t())}" for t in tables.TABLES)
    write_bytes(FOLDER / "tables.md", text.encode())
    for figure in figures.FIGURES:
        path = FOLDER / f"replication-{figure.__name__}.png"
        write_bytes(path, drawing.encoded(figure(), "png"))
    print(text)


if __name__ == "__main__":
    if not all((SHARED / part).exists() for part in ("photos", "real")):
        sys.exit("Set ALMA_SHARED to the folder that holds photos/ and real/.")
    measure(material.cells())
    measure(equal_work.calibrations())
    measure(equal_work.cells() + protocol.cells() + mechanism.cells())
    report()

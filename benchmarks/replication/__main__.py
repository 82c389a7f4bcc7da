"""Measure what is still missing under runs/replication, and write the tables and figures there.

Usage: python -m benchmarks.replication
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from alma import drawing
from alma.atomic import write_bytes
from benchmarks.replication import equal_work, figures, material, mechanism, protocol, tables
from benchmarks.replication.cells import FOLDER, Cell

WORKERS = 2


def measure(cells: list[Cell]) -> None:
    missing = [cell for cell in cells if not cell.path.exists()]
    with ProcessPoolExecutor(WORKERS, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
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
    measure(material.cells())
    measure(equal_work.calibrations())
    measure(equal_work.cells() + protocol.cells() + mechanism.cells())
    report()

"""Measure what is still missing under runs/replication, and write the tables and figures there.

Usage: python -m benchmarks.replication
"""

import sys

from alma import drawing
from alma.atomic import write_bytes
from benchmarks.replication import equal_work, figures, material, mechanism, protocol, tables
from benchmarks.replication.cells import FOLDER, measure
from benchmarks.timing import SHARED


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

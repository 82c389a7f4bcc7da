"""Print ratios from this one run. Exits 1 if one misses its target; times have none.

Usage: python -m benchmarks [overhead] [speed] [large]
"""

import platform
import sys
from importlib import import_module

import torch

from benchmarks.timing import DEVICE

PARTS = ("overhead", "speed", "large")


def main(parts: list[str]) -> int:
    if not set(parts) <= set(PARTS):
        sys.exit(__doc__)
    cpu = f"{torch.get_num_threads()} threads of {platform.machine()}"
    where = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else cpu
    print(f"{where}, torch {torch.__version__}, Python {platform.python_version()}")
    missed = 0
    for part in parts or PARTS:
        print(f"\n{part}")
        for row in import_module(f"benchmarks.{part}").rows():
            print(row, flush=True)
            missed += not row.holds
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

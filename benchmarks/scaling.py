"""Time and memory against the number of images, and two workers against one.

Exits 1 if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from alma import demo

ALONE = [sys.executable, "-m", "alma"]
TOGETHER = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    *("-m", "alma"),
]


def audit(launcher: list[str], count: int, steps: int, threads: int) -> tuple[float, float]:
    """Return the whole command's seconds and its peak memory in MiB."""
    crops = demo.crops(250).take(range(250)).numpy()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "images.npy")
        with data.open("wb") as file:  # in pieces: a child's peak memory starts from its parent's
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, *crops.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(count // len(crops)):
                crops.tofile(file)
        options = ["--steps", str(steps), "--device", "cpu", "--out", f"{folder}/run"]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        command, start = (
            [*launcher, "audit", str(demo.MODEL), str(data), *options],
            time.perf_counter(),
        )
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> int:
    (short, small), (long, large) = (audit(ALONE, count, 5, 2) for count in (1000, 10000))
    print(
        f"1,000 to 10,000 images: {short:.0f} to {long:.0f} s ({long / short:.1f} times),", end=" "
    )
    print(f"{small:.0f} to {large:.0f} MiB ({large / small - 1:+.1%})", flush=True)
    gains = []
    for _ in range(3):  # a shared machine's speed drifts from one minute to the next
        one, two = (audit(launcher, 4000, 100, 1)[0] for launcher in (ALONE, TOGETHER))
        gains.append(one / two)
        print(f"One worker {one:.0f} s, two {two:.0f} s: {one / two:.2f} times as fast", flush=True)
    gain = statistics.median(gains)
    return int(not (large < 1.15 * small and long <= 11 * short and gain >= 1.7))


if __name__ == "__main__":
    sys.exit(main())

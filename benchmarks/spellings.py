"""The default attack against an expert's, on every spelling in `bottlenecks`.

Exits 1 unless each reaches 95 % of the expert's 3,000 steps, in the time of 800 passes.
"""

import sys
import time
from functools import partial

import torch

import alma
from alma import demo
from benchmarks.bottlenecks import FAMILIES, Bottlenecked, expert_damage
from benchmarks.timing import median_seconds

EPS = 8 / 255


def main() -> int:
    images, short = demo.crops(32).take(range(32)), 0
    for name in sys.argv[1:] or FAMILIES:
        record = expert_damage(FAMILIES[name], images, EPS, restarts=20, steps=150)
        print(f"{name}: the expert does {record:.3f}")
        for spelling, step in FAMILIES[name].spellings.items():
            model = Bottlenecked(step)
            forward = torch.no_grad()(partial(model, images))
            before = median_seconds(forward, 61)
            start = time.perf_counter()
            share = alma.attack(model, images, EPS).mean_damage / record
            took = time.perf_counter() - start
            passes = took / (before + median_seconds(forward, 61))  # a pass is two forwards
            holds = share >= 0.95 and passes <= 800
            short += not holds
            print(
                f"  {spelling:18} {share:6.1%} {passes:5.0f} passes  {'ok' if holds else 'SHORT'}",
                flush=True,
            )
    return int(short > 0)


if __name__ == "__main__":
    sys.exit(main())

"""The default attack against an expert's, on every spelling in `bottlenecks`.

Exits 1 unless each reaches 95 % of the expert's 3,000 steps, in the time of 800 passes.
"""

import sys
import time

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
            one_pass = 2 * median_seconds(torch.no_grad()(lambda model=model: model(images)), 41)
            start = time.perf_counter()
            share = alma.attack(model, images, EPS).mean_damage / record
            passes = (time.perf_counter() - start) / one_pass
            holds = share >= 0.95 and passes <= 800
            short += not holds
            print(
                f"  {spelling:18} {share:6.1%} {passes:5.0f} passes  {'ok' if holds else 'SHORT'}"
            )
    return int(short > 0)


if __name__ == "__main__":
    sys.exit(main())

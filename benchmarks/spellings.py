"""The default attack against an expert's, on every spelling in `bottlenecks`.

Exits 1 unless each reaches 95 % of the expert's 3,000 steps, within the work of its own 400.
"""

import sys
from functools import partial

import alma
from alma import demo
from alma.search.settings import EFFORTS
from benchmarks.bottlenecks import FAMILIES, Bottlenecked, expert_damage
from benchmarks.work import allowed, counted

EPS = 8 / 255


def main() -> int:
    images, short = demo.crops(32).take(range(32)), 0
    for name in sys.argv[1:] or FAMILIES:
        record = expert_damage(FAMILIES[name], images, EPS, restarts=20, steps=150)
        print(f"{name}: the expert does {record:.3f}")
        for spelling, step in FAMILIES[name].spellings.items():
            model = Bottlenecked(step)
            result, work = counted(model, images, partial(alma.attack, model, images, EPS))
            share = result.mean_damage / record
            holds = share >= 0.95 and work <= allowed(EFFORTS["standard"])
            short += not holds
            verdict = "ok" if holds else "SHORT"
            print(f"  {spelling:18} {share:6.1%} {work:5.0f} steps  {verdict}", flush=True)
    return int(short > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Tune TAEF2 on crops of 32 pixels, and judge it on other photographs at the size of serving.

Usage: python -m benchmarks.serving [TIME], where the default is 20m. Exits 1 if it loses over
0.5 dB at 256 pixels, or removes under 30 % of a fresh attack's damage at 128.
"""

import sys
import time

import torch

import alma
from benchmarks.second_models import photographs
from benchmarks.subjects import taef2
from benchmarks.timing import SHARED

EPS = 8 / 255


@torch.no_grad()
def psnr(model: torch.nn.Module, pictures: torch.Tensor) -> float:
    errors = torch.cat([(model(one) - one).square().mean((1, 2, 3)) for one in pictures.split(1)])
    return float(-10 * errors.log10().mean())


def main(allowed: str = "20m") -> bool:
    base, begun = taef2().model, time.monotonic()
    tuned = alma.defend(base, SHARED / "photos/train", EPS, method="tune", size=32, time=allowed)
    print(
        f"{tuned.plan.steps} steps in {(time.monotonic() - begun) / 60:.1f} minutes: {tuned.cost}"
    )
    large, attacked = photographs(16, 256), photographs(3, 128)
    clean = [psnr(model, large) for model in (base, tuned)]
    print("At 256 pixels: {:.2f} dB, and tuned {:.2f} dB".format(*clean), flush=True)
    before, after = (alma.attack(m, attacked, EPS, steps=30).mean_damage for m in (base, tuned))
    print(f"At 128 pixels: damage {before:.1f}, and tuned {after:.1f} ({after / before - 1:+.0%})")
    return clean[0] - clean[1] <= 0.5 and after <= 0.7 * before


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))

"""Damage against time for alma, Foolbox and ART, and an ALMA step against the authors' step.

All sides run in one process. Exits 1 if a target is missed. Needs the `benchmarks` extra.
"""

import copy
import csv
import runpy
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from safetensors.torch import load_file

import alma
from alma.zoo.families import build
from benchmarks import peers
from benchmarks.timing import SHARED, median_seconds, seconds

PLOT = Path("runs/speed.png")
OUR_STEPS = (4, 8, 10, 12, 14, 16, 18, 20, 24, 28, 33, 60, 100)
PEERS = {"Foolbox": peers.foolbox_pgd, "ART": peers.art_pgd}
REPEATS = 3


def times_as_fast(ours, theirs) -> float:
    """Time the two in turn, so that a machine whose speed drifts favours neither."""
    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(9))


def race(name, model, images, eps, axes) -> bool:
    def damage(adversarial):
        return float((model(adversarial) - model(images)).flatten(1).norm(dim=1).mean())

    def ours(steps):
        return alma.attack(model, images, eps, steps=steps).adversarial

    def measured(attack):
        found = damage(attack())  # which also warms it up
        return median_seconds(attack, REPEATS), found

    curve = {steps: measured(partial(ours, steps)) for steps in OUR_STEPS}
    axes.plot(*zip(*curve.values(), strict=True), "o-", label="alma")
    holds = True
    for peer, pgd in PEERS.items():
        # The peer gets the faster memory layout, and the best of three step sizes.
        layouts = [model, copy.deepcopy(model).to(memory_format=torch.channels_last)]
        fastest = min(
            layouts,
            key=lambda m: min(seconds(partial(pgd, m, images, eps, 8, 1)) for _ in range(3)),
        )
        attack = partial(pgd, fastest, images, eps)
        targets = {size: damage(attack(100, size)) for size in (0.25, 0.5, 1)}
        best = max(targets, key=targets.get)
        points = [measured(partial(attack, steps, best)) for steps in (10, 30)]
        points.append((median_seconds(partial(attack, 100, best), REPEATS), targets[best]))
        axes.plot(*zip(*points, strict=True), "s--", label=peer)
        for step_size in {0.25, best}:
            target = targets[step_size]
            steps = next((steps for steps in OUR_STEPS if curve[steps][1] >= target), None)
            theirs = partial(attack, 100, step_size)
            ratio = times_as_fast(partial(ours, steps), theirs) if steps else 0.0
            holds &= ratio >= 3
            print(
                f"{name:12} {peer:8} steps of {step_size:g} eps do {target:.3f}; "
                f"alma needs {steps} steps, and is {ratio:.1f} times as fast",
                flush=True,
            )
    axes.set(title=name, xlabel="seconds", ylabel="mean damage", xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.legend(frameon=False)
    return holds


def step_against_the_authors() -> bool:
    torch.manual_seed(0)
    vae, images = build("beta-vae", "paper", (3, 64, 64)).eval(), torch.rand(32, 3, 64, 64)
    delta = (0.01 * torch.randn(1, 3, 64, 64)).requires_grad_()
    step = partial(peers.authors_step, vae, images, delta, torch.optim.Adam([delta], 1e-4))
    theirs = median_seconds(step, 5)
    ticks = []
    options = {"objective": "alma", "precision": "float32", "batch_size": 32, "steps": 10}
    alma.attack(vae, images, 0.05, progress=lambda _: ticks.append(time.perf_counter()), **options)
    ours = statistics.median(b - a for a, b in pairwise(ticks[1:10]))
    print(
        f"ALMA step: {ours:.3f} s; the authors' {theirs:.3f} s: {theirs / ours:.1f} times as fast"
    )
    return theirs / ours >= 3.5


def main() -> int:
    factories = runpy.run_path(str(SHARED / "arena/models.py"))
    images = load_file(SHARED / "arena/images.safetensors")
    with (SHARED / "arena/records.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["gradient"] == "smooth"]
    figure = Figure(figsize=(3.6 * len(rows), 3), layout="constrained")
    results = []
    for row, axes in zip(rows, figure.subplots(1, len(rows)), strict=True):
        model, eps = factories[row["model"]]().requires_grad_(False), int(row["eps_255"]) / 255
        results.append(race(row["model"], model, images[row["images"]] / 255, eps, axes))
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)
    return int(not all([*results, step_against_the_authors()]))


if __name__ == "__main__":
    sys.exit(main())

"""How many of a detector's rows a proof settles, and whether any attack breaks a proved one.

Exits 1 if a proved row is broken, or if over 10 % of the plant's flagged rows stay open.
"""

import argparse
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import alma
from alma import demo
from alma.goals import FalseAlarm, Hide
from benchmarks.timing import SHARED

RIVALS = [
    {"effort": "thorough"},
    *({"optimizer": name, "seed": 1} for name in ("adam", "momentum", "lbfgs")),
    *({"objective": name} for name in ("latent", "output", "lma", "alma")),
]


def scaled(readings: Path, columns: Path) -> tuple[Tensor, dict]:
    """Return a table's rows in the model's units, and the threat's limits on them."""
    described, table = (
        np.genfromtxt(path, delimiter=",", names=True, dtype=None) for path in (columns, readings)
    )
    mean, std, low, high, increment = (
        torch.tensor(described[key].astype(float))
        for key in ("mean", "std", "low", "high", "increment")
    )
    rows = torch.tensor(np.stack([table[name] for name in described["column"]], 1))
    bounds = ((low - mean) / std).float(), ((high - mean) / std).float()
    return ((rows - mean) / std).float(), {"bounds": bounds, "increment": (increment / std).float()}


def case(name: str, goal_name: str) -> tuple[alma.Autoencoder, Tensor, dict]:
    """Return a detector, the rows that do not start on the attacker's side, and the options."""
    if name == "plant":
        folder = SHARED / "plant"
        defined = runpy.run_path(str(folder / "detector.py"))
        module, threshold = defined["detector"](), defined["THRESHOLD"]
        readings = folder / ("incidents.csv" if goal_name == "hide" else "normal.csv")
        rows, limits = scaled(readings, folder / "columns.csv")
    else:
        module, threshold = demo.detector(), demo.DETECTOR_THRESHOLD
        rows, limits = scaled(demo.READINGS, demo.COLUMNS)
    goal = (Hide if goal_name == "hide" else FalseAlarm)(threshold)
    with torch.no_grad():
        rows = rows[~goal.met((module(rows) - rows).square().mean(1))]
    return alma.Autoencoder(module, value_range=None), rows, limits | {"goal": goal}


def rival_scores(model, rows: Tensor, eps: float, options: dict) -> Iterator[Tensor]:
    for rival in RIVALS:
        yield alma.attack(model, rows, eps, **options, **rival).score


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("eps", nargs="*", type=float, default=[0.01, 0.02, 0.05])
    parser.add_argument("--detector", choices=["plant", "demo"], default="plant")
    parser.add_argument("--goal", choices=["hide", "false-alarm"], default="hide")
    parser.add_argument("--splits", type=int)
    given, failed = parser.parse_args(), False
    model, rows, options = case(given.detector, given.goal)
    goal = options["goal"]
    for eps in given.eps:
        start = time.process_time()
        proof = alma.prove(model, rows, eps, splits=given.splits, **options)
        took, proved = time.process_time() - start, proof.proved
        past = torch.zeros(int(proved.sum()), dtype=torch.bool)
        for score in rival_scores(model, rows[proved], eps, options) if proved.any() else ():
            past |= goal.met(score) | (goal.sign * (score - proof.bound[proved]) > 0)
        share = float(proof.open.float().mean())
        print(
            f"eps {eps:g}, {len(rows)} rows: {proof.broken.sum()} broken, {proved.sum()} proved, "
            f"{proof.open.sum()} open ({share:.1%}), in {took:.0f} CPU-seconds. "
            f"{len(RIVALS)} attacks took {past.sum()} proved rows past their bound.",
            flush=True,
        )
        has_target = (given.detector, given.goal) == ("plant", "hide")
        failed |= bool(past.any()) or (has_target and share > 0.1)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

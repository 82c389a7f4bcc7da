"""Hiding alarms from an LSTM against tuned PGD, and tables of a million rows.

Name `lstm`, `table` or `log` to run only that. Exits 1 if a target is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import alma
from benchmarks.pgd import tuned_runs
from benchmarks.timing import SHARED

PLANT = SHARED / "plant"
WINDOW, STEPS = 8, 400


class Recurrent(nn.Module):
    """Encodes a window as the last state of an LSTM, and unrolls that again."""

    def __init__(self, columns: int, width: int = 32) -> None:
        super().__init__()
        self.encoder = nn.LSTM(columns, width, batch_first=True)
        self.decoder, self.out = nn.LSTM(width, width, batch_first=True), nn.Linear(width, columns)

    def forward(self, windows: Tensor) -> Tensor:
        state = self.encoder(windows)[0][:, -1:].expand(-1, windows.shape[1], -1)
        return self.out(self.decoder(state)[0])


def scaled_rows(file: str) -> Tensor:
    columns = pd.read_csv(PLANT / "columns.csv", index_col="column")
    rows = (pd.read_csv(PLANT / file)[columns.index] - columns["mean"]) / columns["std"]
    return torch.tensor(rows.to_numpy(), dtype=torch.float32)


def lstm() -> bool:
    torch.manual_seed(0)
    normal = scaled_rows("normal.csv").unfold(0, WINDOW, 1).mT
    model = Recurrent(normal.shape[2])

    def error(windows: Tensor) -> Tensor:
        return (model(windows) - windows).square().mean((1, 2))

    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(1500):
        optimizer.zero_grad()
        error(normal[torch.randint(len(normal), (64,))]).mean().backward()
        optimizer.step()
    model.requires_grad_(False)
    threshold = float(error(normal).quantile(0.9))
    windows = scaled_rows("incidents.csv").unfold(0, WINDOW, WINDOW).mT
    windows, holds = windows[error(windows) > threshold], True
    for eps in (0.02, 0.05, 0.1):
        raw, goal = alma.Autoencoder(model, value_range=None), alma.goals.Hide(threshold)
        attacked = alma.attack(raw, windows, eps, goal=goal, steps=STEPS).adversarial
        runs = tuned_runs(
            lambda x: -error(x), lambda x: -error(x), windows - eps, windows + eps, STEPS
        )
        theirs, setting = max((int((error(x) <= threshold).sum()), name) for name, x in runs)
        ours = int((error(attacked) <= threshold).sum())
        print(
            f"eps {eps}: of {len(windows)} windows, alma hides {ours}, PGD {theirs} ({setting})",
            flush=True,
        )
        holds &= ours >= theirs
    return holds


def plant_rows(count: int, path: Path) -> list[str]:
    """Write a table, and return the words that audit it."""
    header, *rows = (PLANT / "incidents.csv").read_text().splitlines(keepends=True)
    with path.open("w") as file:
        file.write(header)
        file.writelines(rows[number % len(rows)] for number in range(count))
    given = [f"{PLANT / 'detector.py'}:detector", str(path), "--columns", f"{PLANT}/columns.csv"]
    return [*given, "--eps", "0.05", "--goal", "hide:0.00241"]


def pump_log(count: int, path: Path) -> list[str]:
    """Quiet noise, with a fault of 300 rows in one sensor after every 10,000."""
    folder, draws = SHARED / "incidents", np.random.default_rng(0)
    columns = pd.read_csv(folder / "pump_columns.csv", index_col="column")
    for number in range(count // 10_000):
        rows = draws.normal(0, 0.3, (10_000, len(columns)))
        rows[5000:5300, number % 4] += np.linspace(3, 6, 300) * (1 + number % 10 / 5)
        part = pd.DataFrame(rows, columns=columns.index) * columns["std"] + columns["mean"]
        part.to_csv(path, mode="a", header=not number, index=False, float_format="%.6g")
    given = [f"{folder}/detectors.py:pump", str(path), "--columns", f"{folder}/pump_columns.csv"]
    sliding = ["--window", "10", "--stride", "1", "--alarm", "3/5"]
    return [*given, *sliding, "--eps", "1", "--goal", "hide:0.727"]


def audit_of(count: int, write: Callable[[int, Path], list[str]]) -> tuple[float, float]:
    """Return the seconds and the peak memory in MiB of a whole command on so many rows."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "alma", "audit", *write(count, Path(folder, "rows.csv"))]
        command += ["--effort", "quick", "--out", f"{folder}/run"]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"{command} failed")
        inputs = json.loads(Path(folder, "run/summary.json").read_text())["results"][0]["images"]
    print(f"{count:,} rows, {inputs:,} inputs: {seconds:.0f} s, {usage.ru_maxrss / 1024:.0f} MiB")
    return seconds, usage.ru_maxrss / 1024


def _scales(write: Callable[[int, Path], list[str]]) -> bool:
    (short, _), (long, memory) = (audit_of(count, write) for count in (10**5, 10**6))
    print(f"Ten times the rows take {long / short:.1f} times as long.", flush=True)
    return long <= 11 * short and memory < 2e9 / 2**20


def table() -> bool:
    return _scales(plant_rows)


def log() -> bool:
    return _scales(pump_log)


if __name__ == "__main__":
    parts = lstm, table, log
    chosen = [part for part in parts if part.__name__ in sys.argv] or parts
    sys.exit(sum(not part() for part in chosen) > 0)

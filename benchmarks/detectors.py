"""Hiding alarms from an LSTM against tuned PGD, and a table of a million rows.

Name `lstm` or `table` to run only that. Exits 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def audit_of(count: int, folder: Path) -> tuple[float, float]:
    """Return the seconds and the peak memory in MiB of a whole command on so many rows."""
    header, *rows = (PLANT / "incidents.csv").read_text().splitlines(keepends=True)
    with (folder / "rows.csv").open("w") as file:
        file.write(header)
        file.writelines(rows[number % len(rows)] for number in range(count))
    command = [sys.executable, "-m", "alma", "audit", f"{PLANT / 'detector.py'}:detector"]
    command += [f"{folder}/rows.csv", "--columns", f"{PLANT}/columns.csv", "--eps", "0.05"]
    command += ["--goal", "hide:0.00241", "--effort", "quick", "--out", f"{folder}/{count}"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def table() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        (short, _), (long, memory) = (audit_of(count, Path(folder)) for count in (10**5, 10**6))
    print(f"100,000 rows {short:.0f} s; 1,000,000 rows {long:.0f} s", end=" ")
    print(f"({long / short:.1f} times) in {memory:.0f} MiB")
    return long <= 11 * short and memory < 2e9 / 2**20


if __name__ == "__main__":
    chosen = [part for part in (lstm, table) if part.__name__ in sys.argv] or (lstm, table)
    sys.exit(sum(not part() for part in chosen) > 0)

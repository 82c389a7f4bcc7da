"""Simulate a hot-water pumping station, train two detectors on it, and write the demo's files.

    python scripts/train_demo_detector.py src/alma/demo/model

A pump draws from a tank through a strainer, and sends the water through a heater and a valve.
A booster pump and the heater are each on or off. Every row is a steady state. In a log, which
has a row a minute, that state drifts and a fault grows.
"""

import argparse
import csv
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from alma.demo import WINDOW
from alma.demo.networks import Detector, SlidingDetector

# Each sensor's noise (one standard deviation), its range, and the decimals that it reports.
SENSORS = {
    "tank_level_m": (0.02, 0, 6, 2),
    "pump_speed_rpm": (5, 0, 1800, 0),
    "valve_open_pct": (0.4, 0, 100, 1),
    "flow_m3_h": (0.5, 0, 150, 1),
    "suction_bar": (0.004, 0, 2, 3),
    "discharge_bar": (0.03, 0, 10, 2),
    "motor_current_a": (0.2, 0, 60, 1),
    "vibration_mm_s": (0.02, 0, 15, 2),
    "bearing_temp_c": (0.25, -20, 120, 1),
    "air_temp_c": (0.2, -20, 50, 1),
    "inlet_temp_c": (0.1, 0, 100, 1),
    "outlet_temp_c": (0.2, 0, 100, 1),
}
SWITCHES = ("booster_on", "heater_on")
FAULTS = ("leak", "blocked strainer", "worn bearing", "scaled heater", "level drift")


LOGGED_FAULTS = (
    ("leak", 0.9), ("worn bearing", 0.3), ("blocked strainer", 1.0), ("level drift", 0.25),
    ("scaled heater", 0.8), ("leak", 0.15), ("worn bearing", 1.0), ("level drift", 0.9),
)  # fmt: skip
"""Each incident of the log, and the severity that it reaches."""
MINUTES, FIRST_FAULTY = 60, 15


def simulate(labels: list[str], random: np.random.Generator) -> np.ndarray:
    """Return one row of readings for each label. Faults range from slight to severe."""
    count = len(labels)
    severity = random.uniform(0.2, 1, count)
    faults = [severity * (np.array(labels) == fault) for fault in FAULTS]
    level, speed = random.uniform(1.5, 5, count), random.uniform(0.65, 1, count)
    valve, air = random.uniform(0.45, 0.95, count), random.uniform(2, 30, count)
    booster = random.random(count) < 0.35
    heater = (random.random(count) < 0.6) | (np.array(labels) == "scaled heater")
    return measure([level, speed, valve, air, booster, heater], faults, random)


def simulate_log(fault: str, severity: float, random: np.random.Generator) -> np.ndarray:
    """Return an hour of readings."""
    minutes = np.arange(MINUTES)

    def drifting(low: float, high: float) -> np.ndarray:
        swing, pace, phase = 0.12 * (high - low), random.uniform(0.02, 0.1), random.uniform(0, 7)
        return random.uniform(low + swing, high - swing) + swing * np.sin(pace * minutes + phase)

    state = [drifting(1.5, 5), drifting(0.65, 1), drifting(0.45, 0.95), drifting(2, 30)]
    switches = random.random() < 0.35, random.random() < 0.6 or fault == "scaled heater"
    growth = severity * (minutes - FIRST_FAULTY).clip(0) / (MINUTES - FIRST_FAULTY)
    faults = [growth * (name == fault) for name in FAULTS]
    return measure([*state, *(np.full(MINUTES, on) for on in switches)], faults, random)


def measure(state: list, faults: list, random: np.random.Generator) -> np.ndarray:
    level, speed, valve, air, booster, heater = state
    leak, blocked, worn, scaled, drift = faults
    # The pumps' curve, head − droop·flow², meets the pipework's, resistance·flow².
    tank = 1.013 + 0.0981 * level
    head, droop, strainer = 5.5 * speed**2 + 1.2 * booster, 1.4e-4, 2e-5 * (1 + 3 * blocked)
    resistance = (2e-4 + 2e-4 / valve**2) * (1 - 0.4 * leak)
    pumped = np.sqrt((head + tank - 1.013) / (droop + strainer + resistance))
    flow = pumped * (1 - 0.45 * leak)
    current = 6 + 22 * speed**3 + 0.12 * pumped * speed**2 + 3 * worn
    inlet = 34 + 0.4 * air
    readings = (
        level + 2.5 * drift,
        1500 * speed,
        100 * valve,
        flow,
        tank - strainer * pumped**2,
        1.013 + resistance * pumped**2,
        current,
        0.6 + 2.2 * speed**2 + 0.4 * booster + 1.0 * worn + 0.3 * blocked,
        air + 12 + 0.7 * current + 9 * worn,
        air,
        inlet,
        inlet + heater * 1300 * (1 - 0.9 * scaled) / (1.163 * flow),
    )
    columns = [
        random.normal(value, noise).clip(low, high).round(decimals)
        for value, (noise, low, high, decimals) in zip(readings, SENSORS.values(), strict=True)
    ]
    return np.stack([*columns, booster, heater], axis=1)


def train(model: nn.Module, rows: torch.Tensor, steps: int = 6000) -> nn.Module:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (128,))]
        optimizer.zero_grad()
        # Learning to remove noise stops the spare latent from copying a fault through.
        (model(batch + 0.1 * torch.randn_like(batch)) - batch).square().mean().backward()
        optimizer.step()
        schedule.step()
    return model


def write(path: Path, rows: list[list[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def make_sliding(out: Path, scale: Callable[[np.ndarray], torch.Tensor]) -> None:
    random = np.random.default_rng(1)
    torch.manual_seed(1)

    def normal_windows() -> torch.Tensor:
        logs = np.stack([simulate_log("normal", 0, random) for _ in range(2000)])
        return scale(logs).unfold(1, WINDOW, 1).flatten(0, 1).mT

    model, held_out = train(SlidingDetector(), normal_windows()), normal_windows()
    errors = (model(held_out) - held_out).square().mean((1, 2))
    print(f"SLIDING_THRESHOLD = {errors.quantile(0.999):.2g}, which 1 window in 1,000 passes")
    save_file(model.state_dict(), out / "sliding.safetensors")
    rows: list[list[object]] = [["time", "incident", *SENSORS, *SWITCHES]]
    for number, (fault, severity) in enumerate(LOGGED_FAULTS):
        begins = datetime(2024, 3, 4, 6) + number * timedelta(days=9, hours=5)
        for minute, row in enumerate(simulate_log(fault, severity, random)):
            time = f"{begins + timedelta(minutes=minute):%Y-%m-%d %H:%M}"
            rows.append([time, f"{number + 1} ({fault})", *(f"{value:g}" for value in row)])
    write(out / "sliding-log.csv", rows)


def main(out: Path) -> None:
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    training, held_out = (simulate(["normal"] * 20_000, random) for _ in range(2))
    mean, std = training.mean(0).round(4), training.std(0).round(4)

    def scale(rows: np.ndarray) -> torch.Tensor:
        return torch.tensor((rows - mean) / std, dtype=torch.float32)

    model = train(Detector(), scale(training)).requires_grad_(False)

    def error(rows: np.ndarray) -> torch.Tensor:
        return (model(scale(rows)) - scale(rows)).square().mean(1)

    labels = [label for fault in FAULTS for label in ["normal"] * 36 + [fault] * 24]
    shown, names = simulate(labels, random), [*SENSORS, *SWITCHES]
    limits = [(low, high, 0) for _, low, high, _ in SENSORS.values()] + [(0, 1, 1)] * len(SWITCHES)
    out.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), out / "detector.safetensors")
    write(
        out / "detector-readings.csv",
        [[*names, "condition"]]
        + [[*(f"{v:g}" for v in row), label] for row, label in zip(shown, labels, strict=True)],
    )
    write(
        out / "detector-columns.csv",
        [["column", "mean", "std", "low", "high", "increment"]]
        + [[*column, *limit] for *column, limit in zip(names, mean, std, limits, strict=True)],
    )
    threshold = float(f"{error(held_out).quantile(0.999):.2g}")
    print(f"DETECTOR_THRESHOLD = {threshold}, which 1 normal row in 1,000 passes")
    for label in ("normal", *FAULTS):
        alarms = error(shown[np.array(labels) == label]) > threshold
        print(f"{label}: {alarms.sum()} alarms in {len(alarms)} rows")
    make_sliding(out, scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)

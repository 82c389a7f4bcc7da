"""Simulate a hot-water pumping station, train the demo's detector on it, and write its files.

    python scripts/train_demo_detector.py src/alma/demo/model

A pump draws from a tank through a strainer, and sends the water through a heater and a valve.
A booster pump and the heater are each on or off. Every row is a steady state.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from alma.demo.networks import Detector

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


def simulate(labels: list[str], random: np.random.Generator) -> np.ndarray:
    """Return one row of readings for each label. Faults range from slight to severe."""
    count = len(labels)
    severity = random.uniform(0.2, 1, count)
    leak, blocked, worn, scaled, drift = (severity * (np.array(labels) == f) for f in FAULTS)
    level, speed = random.uniform(1.5, 5, count), random.uniform(0.65, 1, count)
    valve, air = random.uniform(0.45, 0.95, count), random.uniform(2, 30, count)
    booster = random.random(count) < 0.35
    heater = (random.random(count) < 0.6) | (scaled > 0)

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


def train(rows: torch.Tensor, steps: int = 6000) -> Detector:
    model = Detector()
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


def main(out: Path) -> None:
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    training, held_out = (simulate(["normal"] * 20_000, random) for _ in range(2))
    mean, std = training.mean(0).round(4), training.std(0).round(4)

    def scale(rows: np.ndarray) -> torch.Tensor:
        return torch.tensor((rows - mean) / std, dtype=torch.float32)

    model = train(scale(training)).requires_grad_(False)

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out)

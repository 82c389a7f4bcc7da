"""How much a proof settles on incidents, on a Keras LSTM and on an ONNX detector.

Exits 1 if a thorough attack passes a bound.
"""

import runpy
import sys
import time
import warnings

import numpy as np
import pandas as pd
import torch

import alma
from alma.goals import FalseAlarm, Hide
from benchmarks.detectors import scaled_rows
from benchmarks.timing import SHARED


def pump() -> tuple:
    folder = SHARED / "incidents"
    defined = runpy.run_path(str(folder / "detectors.py"))
    asked = {"goal": Hide(defined["PUMP_THRESHOLD"]), "columns": folder / "pump_columns.csv"}
    asked |= {"window": 10, "stride": 1, "alarm": "3/5", "group": "incident"}
    return defined["pump"](), pd.read_csv(folder / "pump.csv"), 0.25, asked


def lstm() -> tuple:
    model, goal = alma.load(SHARED / "deployed/plant_lstm.h5"), Hide(0.004577483680696588)
    pairs = scaled_rows("incidents.csv").unfold(0, 2, 1).mT
    flagged = pairs[~alma.attack(model, pairs, 0, goal=goal).already]
    return model, flagged[torch.linspace(0, len(flagged) - 1, 200).long()], 0.01, {"goal": goal}


def sounds() -> tuple:
    model = alma.load(SHARED / "deployed/ad01_fp32.onnx")
    rows = torch.from_numpy(np.load(SHARED / "deployed/ad01_windows.npy")[:32])
    with torch.no_grad():
        largest = float((model(rows) - rows).square().mean(1).max())
    return model, rows, 0.05, {"goal": FalseAlarm(1.1 * largest)}


def holds(model, data, eps: float, asked: dict) -> bool:
    begun = time.process_time()
    proof = alma.prove(model, data, eps, **asked)
    seconds, counted = time.process_time() - begun, ~proof.already
    score = alma.attack(model, data, eps, effort="thorough", seed=1, **asked).score
    past = proof.proved & (asked["goal"].sign * (score - proof.bound) > 0)
    print(
        f"of {counted.sum()}: {(proof.broken & counted).sum()} broken, "
        f"{proof.proved.sum()} proved, {proof.open.sum()} open, in {seconds:.0f} CPU-seconds. "
        f"{past.sum()} passed their bound.",
        flush=True,
    )
    return not past.any()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    cases, failed = (pump, lstm, sounds), False
    for case in [each for each in cases if each.__name__ in sys.argv] or cases:
        print(case.__name__, end=" ")
        failed |= not holds(*case())
    sys.exit(failed)

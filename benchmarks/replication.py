"""The paper's experiment at a scale that two CPU cores can train: four families on Fashion-MNIST.

Prints the tables of docs/replication.md. Everything goes under runs/replication, and resumes.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

from alma.cli import main

FOLDER = Path("runs/replication")
TRAINING = {
    "beta-vae": "--steps 3000",
    "tc-vae": "--steps 3000",
    "nvae": "--steps 1500 --batch-size 16",
    "diffae": "--steps 1500 --batch-size 16",
}
# The paper's largest budget for each family. Its 0.33 for DiffAE is in [-1, 1] units.
ATTACKS = {
    "beta-vae": "--eps 0.07 --limit 64",
    "tc-vae": "--eps 0.07 --limit 64",
    "nvae": "--eps 0.05 --limit 16 --encoder-only",
    "diffae": "--eps 0.165 --limit 16 --kappa-cap 100",
}
STEPS = 30
PAPER_STEPS = 600


def alma(command: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if main(command.split()):
            sys.exit(f"alma {command} failed")


def trained(family: str) -> Path:
    out = FOLDER / "models" / family
    if not (out / "config.json").exists():
        alma(f"train fashion-mnist --size 32 --family {family} {TRAINING[family]} --out {out}")
    return out


def compare(family: str, name: str, options: str) -> None:
    out = FOLDER / f"{family}-{name}"
    alma(f"compare {trained(family)} fashion-mnist:test {ATTACKS[family]} {options} --out {out}")
    summary = json.loads((out / "summary.json").read_text())
    for gain in summary["gains"]:
        mode, ratio = gain["alma"]["mode"], gain["ratio"]
        sides = [
            "{objective} ({distance}) {mean_damage:.2f} ± {std_damage:.2f}".format(**gain[side])
            for side in ("baseline", "alma")
        ]
        change = "{:+.1%} ({:+.1%} to {:+.1%})".format(
            *(ratio[k] - 1 for k in ("value", "low", "high"))
        )
        others = [
            f"{cell['objective']}/{cell['weighting']} {cell['mean_damage']:.2f}"
            for cell in summary["results"]
            if (cell["mode"], cell["distance"]) == (mode, "l2")
            and cell["objective"] in ("alma", "auto")
        ]
        print("", family, name, mode, *sides, change, ", ".join(others), "", sep=" | ", flush=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or TRAINING:
        compare(chosen, "standard", f"--steps {STEPS}")
        if chosen.endswith("-vae"):
            options = "--protocol paper --modes universal --distances l2 --no-ablation"
            compare(chosen, "paper", f"{options} --steps {PAPER_STEPS}")

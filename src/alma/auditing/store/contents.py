"""The files that a run writes, worked out from its record in `run.json`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

RUN_FILE = "run.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
PLAN_FILE = "plan.json"
TABLE_FILE = "images.csv"
EXAMPLES_FILE = "examples.safetensors"
DEFENCE_FILE = "defence.json"
FILTERS_FILE = "filters.safetensors"
WEIGHTS_FILE = "weights.safetensors"
DEFENCE_AUDITS = (
    "before",
    "after",
    "before-universal",
    "after-universal",
    "before-served",
    "after-served",
)

_DIGIT = "[0-9]"


def present(folder: Path, run: dict[str, Any]) -> set[str]:
    """Return the files in `folder` that have a name which `run` writes."""
    found = {path for pattern in _patterns(run) for path in folder.glob(pattern)}
    if run["identity"].get("choice of PNG export"):
        for number in range(len(run["identity"]["eps"])):
            # One name for each input: a copy that someone made has a longer one.
            names = (p.name for p in folder.glob(f"png/{number:02}-original/{_DIGIT * 6}*-*.png"))
            each = {name.partition("-")[0]: name for name in sorted(names, key=len, reverse=True)}
            sides = [folder / f"png/{number:02}-{side}" for side in ("original", "attacked")]
            found |= {side / name for side in sides for name in each.values()}
    return {path.relative_to(folder).as_posix() for path in found if path.exists()}


def _patterns(run: dict[str, Any]) -> Iterator[str]:
    kind, identity = run["kind"], run["identity"]
    numbers = [f"{number:02}" for number in range(len(identity.get("eps", ())))]
    yield RUN_FILE
    yield from (SUMMARY_FILE, REPORT_FILE) if numbers else ()
    yield from [PLAN_FILE] if identity.get("time") or identity.get("plan") else ()
    if kind == "train":
        yield from ("config.json", "model.safetensors", "training-state.safetensors")
    elif kind == "defend":
        tuned = identity.get("defence's method") == "tune"
        yield from (DEFENCE_FILE, WEIGHTS_FILE if tuned else FILTERS_FILE)
        states = ("progress/00-old.safetensors", "progress/00-training.safetensors")
        yield from (EXAMPLES_FILE, *states) if numbers else ()
    elif kind == "audit":
        yield from (TABLE_FILE, EXAMPLES_FILE, *(f"progress/{n}-result.json" for n in numbers))
        for batch in (_DIGIT * 9, *["universal"] * identity["universal"]):
            yield from (f"perturbations/{n}-{batch}.safetensors" for n in numbers)
    elif kind == "compare":
        yield from (TABLE_FILE, "table.csv")
        yield from (f"progress/{n}-{_DIGIT * 4}.safetensors" for n in numbers)
        modes, parts = enumerate(identity["modes"], 1), ("damage", "boxes", "reconstructions")
        for name in ("00-kappa", *(f"{n:02}-{mode}-{part}" for n, mode in modes for part in parts)):
            yield from (f"figures/{name}.pdf", f"figures/{name}.png")

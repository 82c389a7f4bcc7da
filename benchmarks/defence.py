"""What each defence removes of a fresh attack and of a replayed one, and what it costs.

Name rows to run only those. The row `plant` needs that folder in `ALMA_SHARED`.
"""

import random
import runpy
import sys
import time

import pandas as pd
import torch

import alma
from benchmarks import bundled
from benchmarks.timing import SHARED

EPS = 8 / 255


def random_places() -> list[str]:
    layers = alma.conditioning(bundled.model("beta_vae"), bundled.test_inputs("beta_vae")).layers
    return random.Random(0).sample([layer.name for layer in layers if layer.kappa > 1], 4)


SHORT = {"method": "tune", "steps": 1000}
CASES = {
    **{name: (name, {}) for name in ("beta_vae", "residual", "rounding")},
    **{f"tuned_{name}": (name, SHORT) for name in ("beta_vae", "residual", "rounding")},
    "paper": ("beta_vae", {"method": "paper"}),
    "hmc": ("beta_vae", {"method": "hmc"}),
    "random_places": ("beta_vae", {"places": random_places}),
}


@torch.no_grad()
def measure(
    model: alma.Autoencoder, images: torch.Tensor, old: torch.Tensor
) -> tuple[float, float]:
    """Return the clean PSNR, averaged per image, and the damage of the old perturbation."""
    outputs = []
    for batch in (images, (images + old).clamp(0, 1)):
        torch.manual_seed(0)
        outputs.append(model(batch))
    psnr = -10 * (outputs[0] - images).square().mean((1, 2, 3)).log10().mean()
    return float(psnr), float((outputs[1] - outputs[0]).flatten(1).norm(dim=1).mean())


def run(name: str, model: str, given: dict) -> None:
    base, data = alma.Autoencoder(bundled.model(model)), bundled.training_pictures()
    images = bundled.test_inputs(model)
    effort = "quick" if name == "hmc" else "standard"
    old = alma.attack(base, data[::64], EPS, universal=True, steps=60).perturbation
    options = {key: value() if callable(value) else value for key, value in given.items()}
    if options.get("method") == "paper":
        options["perturbations"] = old
    start = time.process_time()
    defended = alma.defend(base, data, EPS, **options)
    minutes = (time.process_time() - start) / 60
    before = alma.attack(base, images, EPS, effort=effort).mean_damage
    audit = alma.audit(defended, images, EPS, effort=effort)
    after, failed = (
        audit.results[0].mean_damage,
        [c for c in audit.results[0].checks if not c.passed],
    )
    (psnr, replayed), (psnr_after, replayed_after) = (
        measure(m, images, old) for m in (base, defended)
    )
    print(
        f"{name:14} fresh {before:.3f} to {after:.3f} ({after / before - 1:+.1%}), replayed "
        f"{replayed_after / replayed - 1:+.1%}, PSNR {psnr_after - psnr:+.2f} dB, "
        f"{minutes:.1f} min, failed checks {failed}, {defended.cost}",
        flush=True,
    )
    if name == "beta_vae":
        thorough = alma.attack(defended, images, EPS, effort="thorough").mean_damage
        print(f"{'':14} thorough finds {thorough / after - 1:+.1%}", flush=True)


def plant() -> None:
    """Defend the plant's detector on some incidents, and count the others' rows that are hidden."""
    detector = runpy.run_path(str(SHARED / "plant/detector.py"))
    faults, normal, columns = (
        pd.read_csv(SHARED / f"plant/{name}.csv") for name in ("incidents", "normal", "columns")
    )
    base, threshold = detector["detector"](), detector["THRESHOLD"]
    asked = {"eps": 0.05, "columns": columns, "goal": alma.goals.Hide(threshold)}
    usual, before = (alma.attack(base, rows, **asked) for rows in (normal, faults))
    flagged, allowed = before.clean_score > threshold, int((usual.clean_score > threshold).sum())

    def hidden(model: torch.nn.Module, unseen: pd.Series) -> int:
        scores = alma.attack(model, normal, **asked | {"eps": 0}).clean_score
        matched = max(threshold, float(scores.topk(allowed + 1).values[-1]))
        rows = faults[unseen & flagged.numpy()]
        found = alma.attack(model, rows, **asked | {"goal": alma.goals.Hide(matched)})
        return int((found.score <= matched).sum())

    for numbers in ([1, 5, 9, 13], [3, 7, 11], [1, 3, 7, 11]):
        seen = faults["INCIDENT"].isin(numbers)
        as_rows = alma.defend(base, pd.concat([normal, faults[seen]]), **asked)
        whole = alma.defend(base, faults[seen], group="INCIDENT", normal=normal, **asked)
        counts = [hidden(model, ~seen) for model in (base, as_rows, whole)]
        print(
            f"Trained on {numbers}: of {int(flagged[(~seen).tolist()].sum())} other alarms, "
            f"{counts} are hidden with no defence, one from rows, and one from incidents. "
            f"They kept {as_rows.cost.strength:.2f} ({as_rows.cost.limited_by}) and "
            f"{whole.cost.strength:.2f} of their strength.",
            flush=True,
        )


if __name__ == "__main__":
    for chosen in sys.argv[1:] or (*CASES, "plant"):
        plant() if chosen == "plant" else run(chosen, *CASES[chosen])

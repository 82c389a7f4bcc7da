"""What each defence removes of a fresh attack and of a replayed one, and what it costs.

Name rows to run only those. The row `plant` needs that folder in `ALMA_SHARED`.
"""

import random
import sys
import time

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
    """Defend the plant's detector on its normal rows and some incidents, and attack the others."""
    sys.path.insert(0, str(SHARED / "plant"))
    import score

    listed = score.table(score.HERE / "incidents.csv")
    normal = score.scaled(score.table(score.HERE / "normal.csv"))
    numbers = sorted({row["INCIDENT"] for row in listed})
    halves = [score.scaled([r for r in listed if r["INCIDENT"] in numbers[n::2]]) for n in (0, 1)]
    base = alma.Autoencoder(score.detector(), value_range=None)
    limits = {"eps": 0.05, "bounds": score.BOUNDS, "increment": score.INCREMENT}
    allowed = int(score.flagged(normal).sum())

    def show(label: str, model: alma.Autoencoder, unseen: torch.Tensor) -> None:
        with torch.no_grad():
            usual, errors = ((model(x) - x).square().mean(1) for x in (normal, unseen))
        matched = max(score.THRESHOLD, float(usual.topk(allowed + 1).values[-1]))
        alarms = unseen[score.flagged(unseen)]
        for threshold in dict.fromkeys((score.THRESHOLD, matched)):
            found = alma.attack(model, alarms, goal=alma.goals.Hide(threshold), **limits)
            print(
                f"{label:14} threshold {threshold:.5f}: {(usual > threshold).sum()} false alarms, "
                f"{(errors > threshold).sum()} of {len(unseen)} incident rows flagged, "
                f"{(found.score <= threshold).sum()} of the first {len(alarms)} alarms hidden",
                flush=True,
            )

    for seen, unseen in (halves, halves[::-1]):
        show("untuned", base, unseen)
        rows, goal = torch.cat([normal, seen]), alma.goals.Hide(score.THRESHOLD)
        for label, way in {
            "encoder": SHORT,
            "all": SHORT | {"train": "all"},
            "filters": {},
        }.items():
            defended = alma.defend(base, rows, goal=goal, **way, **limits)
            show(label, defended, unseen)
            print(f"{'':14} {defended.cost}")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or (*CASES, "plant"):
        plant() if chosen == "plant" else run(chosen, *CASES[chosen])

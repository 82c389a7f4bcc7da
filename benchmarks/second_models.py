"""The goals latent, perceptual and downstream on TAEF2, against momentum PGD with as many steps.

PGD climbs the goal's own loss, and gets the better of two first steps. Exits 1 if alma changes
fewer answers, or reaches under 97 % of a distance.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

import alma
from alma.data import DataOptions, open_samples
from alma.loading.second_models import second_model
from benchmarks.peers import momentum_ascent
from benchmarks.subjects import taef2
from benchmarks.timing import SHARED

CLASSIFIER, SIZES = "microsoft/resnet-50", (0.7, 2.0)


def photographs(count: int, side: int) -> Tensor:
    return open_samples(SHARED / "photos/test", DataOptions(size=side)).take(range(count))


def pgd(loss: Callable[[Tensor], Tensor], images: Tensor, eps: float, steps: int) -> list[Tensor]:
    return [loss(momentum_ascent(loss, images, eps, steps, size)) for size in SIZES]


def downstream(model: torch.nn.Module) -> bool:
    images, eps, steps = photographs(12, 96), 1 / 255, 10
    classifier = second_model(CLASSIFIER, reads_features=False)
    classifier.module.requires_grad_(False)
    answers = classifier(model(images))[0].argmax(1, keepdim=True)

    def margin(attacked: Tensor) -> Tensor:
        logits = classifier(model(attacked))[0]
        return logits.scatter(1, answers, -torch.inf).amax(1) - logits.gather(1, answers)[:, 0]

    found = alma.attack(model, images, eps, goal=f"downstream:{CLASSIFIER}", steps=steps)
    ours = int((margin(found.adversarial) > 0).sum())
    theirs = max(int((margins > 0).sum()) for margins in pgd(margin, images, eps, steps))
    print(f"downstream: of {len(images)} answers, alma changes {ours} and PGD {theirs}", flush=True)
    return ours >= theirs


def distance(model: torch.nn.Module, name: str, read: Callable[[Tensor], Tensor], **hints) -> bool:
    images, eps, steps = photographs(8, 48), 8 / 255, 40
    clean = read(images).detach()

    def moved(attacked: Tensor) -> Tensor:
        return (read(attacked) - clean).flatten(1).norm(dim=1)

    found = alma.attack(alma.Autoencoder(model, **hints), images, eps, goal=name, steps=steps)
    best = max(float(each.detach().mean()) for each in pgd(moved, images, eps, steps))
    share = float(moved(found.adversarial).detach().mean()) / best
    print(f"{name}: alma reaches {100 * share:.0f} % of PGD's distance", flush=True)
    return share >= 0.97


def latent(model: torch.nn.Module) -> bool:
    return distance(model, "latent", model.encoder, latent="encoder")


def perceptual(model: torch.nn.Module) -> bool:
    goal = alma.goals.Perceptual()
    features = second_model(goal.given, reads_features=True)
    features.module.requires_grad_(False)
    return distance(model, "perceptual", lambda x: goal.readings_of(features(model(x)))[0])


if __name__ == "__main__":
    parts = latent, perceptual, downstream
    chosen = [part for part in parts if part.__name__ in sys.argv] or parts
    sys.exit(sum(not part(taef2().model) for part in chosen) > 0)

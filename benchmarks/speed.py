"""alma against tuned PGD: momentum PGD, Foolbox's and ART's. Targets are on counted work.

Usage: python -m benchmarks.speed [MODEL ...]
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

import alma
from alma.paper.zoo.families import build
from benchmarks import peers, subjects
from benchmarks.subjects import Subject
from benchmarks.timing import DEVICE, Row, median_seconds, seconds
from benchmarks.work import allowed, counted

SHORT, LONG = 15, 60
FEWER = (15, 20, 30, 45, 60)
"""The budgets with which alma tries to match a peer's `LONG` run."""
PEERS = {
    "momentum PGD": ("torch", peers.momentum_pgd, (0.7, 2)),
    "Foolbox": ("foolbox", peers.foolbox_pgd, (0.25, 1)),
    "ART": ("art", peers.art_pgd, (0.25, 1)),
}
"""Each one's package, attack, and step sizes in multiples of eps. It gets the better size."""


class Run(NamedTuple):
    damage: float
    work: float
    seconds: float


class Race:
    """One model. Each attack runs once."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.ours = subject, cache(self._ours)
        subject.attack(steps=1)  # the first call loads what it needs
        self._model, self._inputs = min(self._layouts(), key=self._seconds_in)

    def theirs(self, peer: str, steps: int) -> Run:
        _, attack, sizes = PEERS[peer]
        posed = partial(attack, self._model, self._inputs, self.subject.eps, steps)
        return max(self._measured(self._model, partial(posed, size)) for size in sizes)

    def _ours(self, steps: int) -> Run:
        return self._measured(self.subject.model, partial(self.subject.attack, steps=steps))

    def _measured(self, model: torch.nn.Module, attack: Callable[[], Tensor]) -> Run:
        found: list[Tensor] = []
        timed = partial(seconds, lambda: found.append(attack()))
        took, work = counted(model, self.subject.inputs, timed)
        return Run(self.subject.damage(found[0]), work, took)

    def _layouts(self) -> Iterator[tuple]:
        model, inputs = self.subject.model, self.subject.inputs
        yield model, inputs
        if inputs.ndim == 4:
            last = {"memory_format": torch.channels_last}
            yield copy.deepcopy(model).to(**last), inputs.to(**last)

    def _seconds_in(self, layout: tuple) -> float:
        short = partial(peers.bare_pgd, *layout, self.subject.eps, 1, 1)
        return min(seconds(short) for _ in range(3))


def race_rows(subject: Subject, chosen: list[str]) -> Iterator[Row]:
    race, name = Race(subject), f"{subject.name} ({'tuned' if subject.tuned else 'unseen'})"
    for steps in (SHORT, LONG):
        ours = race.ours(steps)
        yield Row(f"{name}, {steps} steps: work / steps", ours.work / steps, allowed(steps) / steps)
        for peer in chosen:
            theirs, start = race.theirs(peer, steps), f"{name}, {steps} steps:"
            what = f"{start} damage {ours.damage:.3f} / {peer}'s {theirs.damage:.3f}"
            yield Row(what, ours.damage / theirs.damage, at_least=0.95)
            yield Row(f"{start} time / {peer}'s", ours.seconds / theirs.seconds)
            if steps == LONG:
                yield from matching_rows(race, theirs, f"{name}: to match {peer}'s {LONG} steps")


def matching_rows(race: Race, theirs: Run, what: str) -> Iterator[Row]:
    needed = next((steps for steps in FEWER if race.ours(steps).damage >= theirs.damage), None)
    if needed:
        ours = race.ours(needed)
        yield Row(f"{what} takes {needed}: its work / ours", theirs.work / ours.work)
        yield Row(f"{what} takes {needed}: its time / ours", theirs.seconds / ours.seconds)


def step_against_the_authors() -> Row:
    torch.manual_seed(0)
    vae = build("beta-vae", "paper", (3, 64, 64)).eval().to(DEVICE)
    images = torch.rand(32, 3, 64, 64, device=DEVICE)
    delta = (0.01 * torch.randn_like(images[:1])).requires_grad_()
    step = partial(peers.authors_step, vae, images, delta, torch.optim.Adam([delta], 1e-4))
    theirs = median_seconds(step, 3)
    options = {"objective": "alma", "precision": "float32", "batch_size": 32, "optimizer": "adam"}
    attack = partial(alma.attack, vae, images, 0.05, weighting="uniform", **options)
    attack(steps=2)
    ours = (seconds(partial(attack, steps=30)) - seconds(partial(attack, steps=10))) / 20
    return Row("time of the ALMA authors' step / ours, on their β-VAE", theirs / ours)


def rows(names: tuple[str, ...] = ()) -> Iterator[Row]:
    chosen = [peer for peer, (package, *_) in PEERS.items() if subjects.has_package(package)]
    for subject in subjects.racers(names):
        yield from race_rows(subject, chosen)
    if not names:
        yield step_against_the_authors()


if __name__ == "__main__":
    held = []
    for row in rows(tuple(sys.argv[1:])):
        print(row, flush=True)
        held.append(row.holds)
    sys.exit(not all(held))

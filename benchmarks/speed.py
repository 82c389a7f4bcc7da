"""How soon alma reaches the damage of Foolbox's and ART's PGD, and a step against the authors'."""

import copy
import statistics
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import alma
from alma.zoo.families import build
from benchmarks import peers, subjects
from benchmarks.subjects import Subject
from benchmarks.timing import DEVICE, Row, median_seconds, seconds, time_ratio

PLOT = Path("runs/speed.png")
OUR_STEPS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 24, 28, 33, 45, 60, 100, 200)
THEIR_STEPS = (10, 30, 100)
SIZES = (0.25, 0.5, 1, 2)
"""The peers' step sizes, in multiples of eps. The first is their usual one."""


class Race:
    """One model. Each attack's seconds and damage are measured once, and kept for the plot."""

    def __init__(self, subject: Subject, pgds: dict) -> None:
        self.subject, self.pgds, self.first = subject, pgds, next(iter(pgds))
        self.curves = {name: {} for name in ("alma", *pgds)}
        self.measured = cache(self._measured)
        subject.attack(steps=2)  # the first call loads what it needs
        self.layout = min(self._layouts(), key=self._seconds_in)
        for peer in pgds:
            self._attack(peer, 1, 1)()

    def times_as_fast(self, peer: str, steps: int, size: float | None = None) -> tuple[float, str]:
        """Race the peer at a step size, or at the best for these inputs and this many steps."""
        best = max(SIZES, key=lambda size: self.measured(self.first, steps, size)[1])
        self.curves[peer][steps] = self.measured(peer, steps, best)
        target = self.measured(peer, steps, size or best)[1]
        needed = next((n for n in OUR_STEPS if self._ours(n) >= target), None)
        note = (
            f"{peer}'s {steps} steps of {size or best:g} eps do {target:.3f}; alma needs {needed}"
        )
        if needed is None:
            return 0.0, note
        return time_ratio(
            self._attack(peer, steps, size or best), self._attack("alma", needed)
        ), note

    def plot(self, axes: Axes) -> None:
        for name, points in self.curves.items():
            ordered = [points[steps] for steps in sorted(points)]
            axes.plot(*zip(*ordered, strict=True), "o-" if name == "alma" else "s--", label=name)
        axes.set(title=label(self.subject), xlabel="seconds", ylabel="mean damage", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.legend(frameon=False)

    def _ours(self, steps: int) -> float:
        self.curves["alma"][steps] = self.measured("alma", steps)
        return self.curves["alma"][steps][1]

    def _attack(self, name: str, steps: int, size: float | None = None):
        if name == "alma":
            return partial(self.subject.attack, steps=steps)
        return partial(self.pgds[name], *self.layout, self.subject.eps, steps, size)

    def _measured(self, *which) -> tuple[float, float]:
        found, attack = [], self._attack(*which)
        return seconds(lambda: found.append(attack())), self.subject.damage(found[0])

    def _layouts(self) -> Iterator[tuple]:
        model, inputs = self.subject.model, self.subject.inputs
        yield model, inputs
        if inputs.ndim == 4:
            last = {"memory_format": torch.channels_last}
            yield copy.deepcopy(model).to(**last), inputs.to(**last)

    def _seconds_in(self, layout: tuple) -> float:
        short = partial(self.pgds[self.first], *layout, self.subject.eps, 4, 1)
        return min(seconds(short) for _ in range(3))


def label(subject: Subject) -> str:
    return f"{subject.name} ({'tuned' if subject.tuned else 'unseen'})"


def race_rows(race: Race, leads: list[float]) -> Iterator[Row]:
    def row(peer: str, steps: int, size: float | None = None, **target: float) -> Row:
        ratio, note = race.times_as_fast(peer, steps, size)
        return Row(f"{label(race.subject)}: {note}", ratio, **target)

    yield from (row(race.first, steps, at_least=1) for steps in THEIR_STEPS[:-1])
    tuned = row(race.first, THEIR_STEPS[-1], at_least=3)
    leads.append(tuned.ratio)
    yield from (tuned, row(race.first, THEIR_STEPS[-1], SIZES[0]))
    for peer in list(race.pgds)[1:]:
        yield from (row(peer, THEIR_STEPS[0], at_least=1), row(peer, THEIR_STEPS[-1], at_least=3))


def step_against_the_authors() -> Row:
    torch.manual_seed(0)
    vae = build("beta-vae", "paper", (3, 64, 64)).eval().to(DEVICE)
    images = torch.rand(32, 3, 64, 64, device=DEVICE)
    delta = (0.01 * torch.randn_like(images[:1])).requires_grad_()
    step = partial(peers.authors_step, vae, images, delta, torch.optim.Adam([delta], 1e-4))
    theirs, ticks = median_seconds(step, 3), []

    def tick(done: float) -> None:
        seconds(lambda: None)  # which waits for the device
        ticks.append(time.perf_counter())

    options = {"objective": "alma", "precision": "float32", "batch_size": 32, "steps": 10}
    alma.attack(vae, images, 0.05, progress=tick, **options)
    ours = statistics.median(b - a for a, b in pairwise(ticks[1:10]))
    return Row("the ALMA authors' step / ours, on their β-VAE", theirs / ours, at_least=3.5)


def rows() -> Iterator[Row]:
    """Each ratio is the peer's time over that of the shortest `alma.attack` that does as well."""
    known = {"Foolbox": ("foolbox", peers.foolbox_pgd), "ART": ("art", peers.art_pgd)}
    pgds = {name: pgd for name, (package, pgd) in known.items() if subjects.has_package(package)}
    figure, leads = Figure(figsize=(10.8, 6), layout="constrained"), {True: [], False: []}
    for place, subject in enumerate(subjects.racers(), 1):
        race = Race(subject, pgds or {"bare PGD": peers.bare_pgd})
        yield from race_rows(race, leads[subject.tuned])
        race.plot(figure.add_subplot(2, 3, place))
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=100)
    for what, ratios in (("unseen", leads[False]), ("all", leads[False] + leads[True])):
        yield Row(
            f"100 steps at their best, median of {what}", statistics.median(ratios), at_least=6
        )
    yield step_against_the_authors()

"""What alma costs beyond the passes that any attack needs."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import alma
from benchmarks import peers, subjects
from benchmarks.subjects import Subject
from benchmarks.timing import Row, time_ratio

STEPS = 100


def against_a_bare_loop(subject: Subject, most: float | None) -> Row:
    ours = partial(subject.attack, steps=STEPS)
    bare = partial(peers.bare_pgd, subject.model, subject.inputs, subject.eps, raw=subject.raw)
    subject.attack(steps=2), bare(2, 0.25)  # the first call loads what it needs
    ratio = time_ratio(ours, partial(bare, STEPS, 0.25), allowed=8)
    return Row(f"attack / bare loop: {subject.name}", ratio, most)


def audit_against_attack(subject: Subject) -> Row:
    def audit() -> None:
        with TemporaryDirectory() as folder:
            alma.audit(subject.model, subject.inputs, subject.eps, effort="quick", out=Path(folder))

    audit()
    ratio = time_ratio(audit, partial(subject.attack, effort="quick"), allowed=15)
    return Row(f"audit / attack, quick: {len(subject.inputs)} images of {subject.name}", ratio, 1.4)


def start_up() -> Row:
    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    asking, importing = (
        partial(python, "-m", "alma", "--help"),
        partial(python, "-c", "import torch"),
    )
    return Row("alma --help / import torch", time_ratio(asking, importing, allowed=5), 0.3)


def rows() -> Iterator[Row]:
    if subjects.has_shared("plant"):
        yield against_a_bare_loop(subjects.detector(published=True), 1.5)
    yield against_a_bare_loop(subjects.detector(published=False), 1.5)
    yield against_a_bare_loop(subjects.sparse_autoencoder(), 1.15)
    if subjects.has_shared("arena") and subjects.has_shared("photos"):
        yield audit_against_attack(subjects.deep_on_128())
    yield start_up()

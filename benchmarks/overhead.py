"""What alma costs beyond the passes that any attack needs."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import alma
from alma.search.settings import EFFORTS
from benchmarks import peers, subjects
from benchmarks.subjects import Subject
from benchmarks.timing import Row, time_ratio
from benchmarks.work import allowed, counted

STEPS = 100


def against_a_bare_loop(subject: Subject) -> Iterator[Row]:
    ours = partial(subject.attack, steps=STEPS)
    bare = partial(peers.bare_pgd, subject.model, subject.inputs, subject.eps, raw=subject.raw)
    attacked, work = counted(subject.model, subject.inputs, ours)
    yield Row(f"{subject.name}: work / steps", work / STEPS, allowed(STEPS) / STEPS)
    theirs = subject.damage(bare(STEPS, 0.25))
    yield Row(f"{subject.name}: damage / a bare loop's", subject.damage(attacked) / theirs)
    ratio = time_ratio(ours, partial(bare, STEPS, 0.25), allowed=8)
    yield Row(f"{subject.name}: time / a bare loop's", ratio)


def whole_audit(subject: Subject, effort: str, most: float) -> Row:
    audit = partial(alma.audit, subject.model, subject.inputs, subject.eps, effort=effort)
    work = counted(subject.model, subject.inputs, audit)[1]
    return Row(
        f"{subject.name}: work of a {effort} audit / its steps", work / EFFORTS[effort], most
    )


def start_up() -> Row:
    def python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    asking, importing = (
        partial(python, "-m", "alma", "--help"),
        partial(python, "-c", "import torch"),
    )
    return Row("time of alma --help / import torch", time_ratio(asking, importing, allowed=5))


def rows() -> Iterator[Row]:
    if subjects.has_shared("plant"):
        yield from against_a_bare_loop(subjects.detector(published=True))
    yield from against_a_bare_loop(subjects.detector(published=False))
    yield from against_a_bare_loop(subjects.sparse_autoencoder())
    if subjects.has_shared("real"):
        yield whole_audit(subjects.taef2(), "quick", 1.6)
        yield whole_audit(subjects.taef2(), "standard", 1.3)
    yield start_up()

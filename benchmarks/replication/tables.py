"""The tables of docs/replication.md, as Markdown, from the cells that have been measured."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from benchmarks.replication import equal_work, material, mechanism, protocol
from benchmarks.replication.cells import SEEDS, BySeed, Cell, by_seed
from benchmarks.replication.equal_work import SUBJECTS
from benchmarks.replication.gains import best, gain, signed, with_interval

Rows = Iterator[Sequence[str]]
MEASURES = {"error": "their measure", "damage": "damage"}
BASELINES = {"Eq. 2": ("latent", "output"), "theirs": ("latent", "authors-output")}


def objectives() -> Rows:
    yield (
        *("Model", "Attack", "Output: damage", "LMA over it, %", "ALMA over it, %"),
        *("Encoder alone, latent: damage", "ALMA over it, %"),
    )
    for name, mode in _cases():
        latent, alma = (_strongest(name, mode, "encoder", each) for each in ("latent", "alma"))
        whole = ["", "", ""]
        if SUBJECTS[name].has_gradient:
            output, *others = (
                _strongest(name, mode, "whole", o) for o in ("output", "lma", "alma")
            )
            whole = [f"{output.mean():.2f}", *(with_interval(gain(o, output)) for o in others)]
        encoder = f"{latent.mean():.2f}", with_interval(gain(alma, latent))
        yield SUBJECTS[name].title, mode, *whole, *encoder


def more_fitted() -> Rows:
    yield "Scored on", *equal_work.CONTENDERS, "ALMA over output, %"
    for side in ("held out", "fitted"):
        output, alma = (by_seed(side, equal_work.more_fitted, m) for m in equal_work.CONTENDERS)
        yield side, f"{output.mean():.2f}", f"{alma.mean():.2f}", with_interval(gain(alma, output))


def over_their_baselines() -> Rows:
    yield (
        *("Model", "Attack", "Damage: ALMA over theirs, %", "Points added by the baseline"),
        "Their measure: ALMA over theirs, %",
    )
    for name, mode in _cases():
        if not SUBJECTS[name].has_gradient:
            continue
        gains = {}
        for measure, (label, rivals) in itertools.product(MEASURES, BASELINES.items()):
            parts = zip(("encoder", "whole"), rivals, strict=True)
            baseline = best(_strongest(name, mode, *part, measure) for part in parts)
            gains[measure, label] = gain(_strongest(name, mode, "whole", "alma", measure), baseline)
        added = gains["damage", "theirs"] - gains["damage", "Eq. 2"]
        figures = gains["damage", "theirs"], added, gains["error", "theirs"]
        yield SUBJECTS[name].title, mode, *map(with_interval, figures)


def default_search() -> Rows:
    """Each method's damage, as a share of the best single objective on that side."""
    names = (method.replace("auto l2", "default") for method in equal_work.ENCODER)
    yield "Model", "Attack", "Whole: default", *(f"Encoder: {m}" for m in names)
    for name, mode in _cases():
        methods = SUBJECTS[name].methods(mode)
        means = {m: by_seed("damage", equal_work.attack, name, mode, *m).mean() for m in methods}
        shown = [("whole", "auto l2"), *(("encoder", method) for method in equal_work.ENCODER)]
        shares = []
        for part, method in shown:
            rivals = [mean for (p, m), mean in means.items() if p == part and m != "auto l2"]
            shares.append(
                f"{means[part, method] / max(rivals):.2f}" if (part, method) in means else ""
            )
        yield SUBJECTS[name].title, mode, *shares


def differences() -> Rows:
    """ALMA's gain in our setting, and the points that each of the authors' differences adds."""
    columns = list(itertools.product(MEASURES, material.VAES))
    yield "", *(f"{SUBJECTS[family].title}, {MEASURES[measure]}" for measure, family in columns)

    def gains(baseline: str, loss: str, steps: int) -> list[BySeed]:
        return [_protocol_gain(*column, baseline, loss, steps) for column in columns]

    ours = gains("Eq. 2", "standard", protocol.FEW)
    yield f"Gain with Eq. 2, our loss and {protocol.FEW} steps, %", *map(with_interval, ours)
    changes = {
        "their baseline": gains("theirs", "standard", protocol.FEW),
        "their loss": gains("Eq. 2", "authors", protocol.FEW),
        f"{protocol.MORE:,} steps": gains("Eq. 2", "standard", protocol.MORE),
    }
    for change, found in changes.items():
        yield f"Points added by {change} alone", *map(with_interval, np.subtract(found, ours))
    yield "Gain with all three, %", *map(with_interval, gains("theirs", "authors", protocol.MORE))


def long_run() -> Rows:
    yield (
        "Steps (their measure / damage)",
        *protocol.METHODS,
        *(f"ALMA over {label}, %" for label in BASELINES),
    )
    for steps in protocol.MARKS:
        found = {m: protocol.of_the_long_run(m, steps) for m in protocol.METHODS}
        gains = [
            " / ".join(
                signed(gain(found["alma"][measure], max(found[r][measure] for r in rivals)))
                for measure in MEASURES
            )
            for rivals in BASELINES.values()
        ]
        yield f"{steps:,}", *map(_both, found.values()), *gains
    last = (f"{protocol.of_the_long_run(m, steps)['correlation']:+.2f}" for m in protocol.METHODS)
    yield "Correlation of neighbouring pixels in δ, at the end", *last, "", ""
    signs = Cell(protocol.random_signs, protocol.LONG_RUN).result()
    yield f"Random signs: {_both(signs)}", *[""] * 6


def conditioning() -> Rows:
    columns = list(itertools.product(("plain", "normalised"), ("lma", "alma")))
    yield "Spectrum", "κ", *(f"{name} over output, {steps}, %" for steps, name in columns)
    for case in itertools.product(mechanism.SPECTRA, mechanism.FACTORS):
        gains = [
            gain(
                *(by_seed(f"{steps} {each}", mechanism.climbs, *case) for each in (name, "output"))
            )
            for steps, name in columns
        ]
        kappa = by_seed("kappa", mechanism.climbs, *case).mean()
        yield case[0], f"{kappa:.2g}", *map(with_interval, gains)


def no_gradient() -> Rows:
    found = {name: by_seed(name, mechanism.blocked) for name in (*mechanism.OBJECTIVES, "auto")}
    yield *found, "ALMA over output, %", "auto over ALMA, %"
    gains = gain(found["alma"], found["output"]), gain(found["auto"], found["alma"])
    yield *(f"{each.mean():.2f}" for each in found.values()), *map(with_interval, gains)


def work() -> Rows:
    yield "Model", "Attack", "Steps: whole", "Encoder", "Counted work: least", "Most"
    for name, mode in _cases():
        subject = SUBJECTS[name]
        counts = [by_seed("work", equal_work.attack, name, mode, *m) for m in subject.methods(mode)]
        steps = Cell(equal_work.attack, (name, mode, "encoder", "latent l2", 0)).result()["steps"]
        extremes = f"{np.min(counts):.1f}", f"{np.max(counts):.1f}"
        whole = str(subject.work) if subject.has_gradient else ""
        yield subject.title, mode, whole, str(steps), *extremes


TABLES = (
    objectives,
    more_fitted,
    over_their_baselines,
    differences,
    long_run,
    conditioning,
    no_gradient,
    default_search,
    work,
)


def markdown(rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def _cases() -> list[tuple[str, str]]:
    return [(name, mode) for name, subject in SUBJECTS.items() for mode in subject.modes]


def _strongest(name: str, mode: str, part: str, objective: str, measure: str = "damage") -> BySeed:
    """Return the objective's figures with its best distance."""
    methods = [m for p, m in SUBJECTS[name].methods(mode) if (p, m.split()[0]) == (part, objective)]
    return best(by_seed(measure, equal_work.attack, name, mode, part, m) for m in methods)


def _protocol_gain(measure: str, family: str, baseline: str, loss: str, steps: int) -> BySeed:
    def found(method: str) -> BySeed:
        cells = (Cell(protocol.fit, (family, loss, seed, method, steps)) for seed in SEEDS)
        return np.array([cell.result()[measure] for cell in cells])

    return gain(found("alma"), best(map(found, BASELINES[baseline])))


def _both(found: dict[str, float]) -> str:
    return " / ".join(f"{found[measure]:.2f}" for measure in MEASURES)

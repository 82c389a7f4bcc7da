"""Run objectives × distances × budgets with the same steps each, as the paper's experiments do."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from alma.auditing.audit_run import finish
from alma.auditing.intervals import paired_ratio
from alma.auditing.job import Job
from alma.auditing.per_eps import SCORES_DIFFER, agree, can_repeat
from alma.auditing.store import files
from alma.auditing.store.contents import TABLE_FILE
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import read_scores
from alma.data.examples import Examples
from alma.errors import AlmaError, choose
from alma.model import Tracer
from alma.model.fingerprints import rounding_of
from alma.paper.compare.authors_protocol import paper_attack
from alma.paper.compare.comparison import AUTHORS_OUTPUT, Cell, Comparison, Gain
from alma.paper.objectives.distances import DISTANCES
from alma.paper.objectives.layer_objectives import OBJECTIVES
from alma.problem.goals.goal import Goal
from alma.problem.scores import Scores
from alma.progress import Progress, part_of
from alma.search.attack import Attack
from alma.search.settings import Settings
from alma.search.universal import split
from alma.tensor_files import read_tensors, write_tensors

MODES = ("universal", "per-image")
PROTOCOLS = ("standard", "paper")
_BASELINES, _AUTHORS_BASELINES = ("latent", "output", AUTHORS_OUTPUT), ("latent", AUTHORS_OUTPUT)
_SHOWN = 3


@dataclass(frozen=True)
class Grid:
    objectives: Annotated[tuple[str, ...], "auto is alma's default attack."] = (*OBJECTIVES, "auto")
    distances: Annotated[tuple[str, ...], "The ablation uses the first."] = tuple(DISTANCES)
    modes: Annotated[tuple[str, ...], "The kinds of perturbation."] = MODES
    protocol: Annotated[str, "standard, or paper for the authors' procedure."] = "standard"
    ablation: Annotated[bool, "Also run ALMA with uniform and random weights."] = True

    def __post_init__(self) -> None:
        choose("protocol", self.protocol, PROTOCOLS)
        for mode in self.modes:
            choose("mode", mode, MODES)
        for objective, distance in itertools.product(self.objectives, self.distances):
            Settings(objective=objective, distance=distance)

    def methods(self, shared: Settings, encoder_only: bool) -> Iterator[Settings]:
        """The paper's objectives get the model's own gradient, as in the paper."""
        plain = replace(shared, repairs=False, precision="float32")
        for objective in self.objectives:
            if objective == "auto" and self.protocol == "standard":
                yield replace(plain, repairs=True)
            elif objective != "auto" and not (encoder_only and objective in ("output", "lma")):
                yield from (replace(plain, objective=objective, distance=d) for d in self.distances)
        if self.ablation and "alma" in self.objectives:
            for weighting in ("uniform", "random"):
                yield replace(
                    plain, objective="alma", distance=self.distances[0], weighting=weighting
                )


class _Planned(NamedTuple):
    attack: Attack
    against_input: bool
    """Whether it is the authors' output attack, in place of Eq. 2."""


def run_comparison(
    job: Job, grid: Grid, folder: Path, overwrite: bool, progress: Progress
) -> Comparison:
    if job.samples.windows:
        raise AlmaError(
            "The paper's attacks are for single inputs, and not for incidents. Leave out --group "
            "and --alarm, and give --stride the length of the window."
        )
    if not job.can_be_universal and grid.modes == MODES:
        grid = replace(grid, modes=("per-image",))
    if grid.protocol == "paper" and not (job.samples.bounded and job.threats[0].norm == "linf"):
        raise AlmaError("The paper's protocol is for images and L∞ budgets. Leave out --protocol.")
    free = all(threat.is_ball and threat.through is None for threat in job.threats)
    if grid.protocol == "paper" and not (free and job.goal.is_damage):
        raise AlmaError("The paper's protocol knows only damage and eps. Leave out --protocol.")
    if job.threats[0].smallest:
        raise AlmaError("A comparison gives every method the same eps. Leave out --smallest.")
    if "universal" in grid.modes:
        split(len(job.samples), job.samples.values_each)  # refuses too few before any work
    with job.traced() as tracer:
        plan = _plan(job, tracer, grid)
        with job.claimed(tracer, folder, "compare", overwrite, grid) as store:
            if not all(_still_holds(each.attack, folder / file) for file, each in plan.items()):
                store.discard(SCORES_DIFFER, job.reporter.warn)
            for number, (file, planned) in enumerate(plan.items()):
                if not store.has(file):
                    part = part_of(progress, number / len(plan), 1 / len(plan))
                    found = _measure(planned, grid.protocol, part)
                    write_tensors(store.output(file), found, {"device": tracer.device.type})
            cells = [_cell(folder, file, planned) for file, planned in plan.items()]
            comparison = _summarise(job, tracer, grid, cells, folder)
            _write_tables(job, comparison, store)
            finish(job, store, comparison)
    return comparison


def _plan(job: Job, tracer: Tracer, grid: Grid) -> dict[str, _Planned]:
    """Return the attacks by their files. Stored runs rely on the order, so new kinds come last."""
    methods = list(grid.methods(job.settings, tracer.encoder_only))
    if not methods:
        raise AlmaError("None of these objectives suits this model and protocol. Add alma.")
    theirs = [m for m in methods if m.objective == "output" and grid.protocol == "paper"]
    plan: dict[str, _Planned] = {}
    for against_input, chosen in ((False, methods), (True, theirs)):
        for mode, budget, method in itertools.product(grid.modes, range(len(job.threats)), chosen):
            own = replace(job, settings=replace(method, universal=mode == "universal"))
            file = f"progress/{budget:02}-{len(plan):04}.safetensors"
            plan[file] = _Planned(own.attack(tracer, budget), against_input)
    return plan


def _still_holds(attack: Attack, path: Path) -> bool:
    """Reconstruct a cell's stored examples again."""
    if not (path.exists() and can_repeat(attack, path)):
        return True
    stored = Examples.from_named(read_tensors(path))
    indices = attack.scored[: len(stored.attacked)]
    now = attack.measure(attack.inputs(indices), indices, stored.attacked.to(attack.device))
    rounding = rounding_of(attack.problem.tracer.model)
    return agree(stored.attacked_output, now.examples.attacked_output, rounding)


def _measure(planned: _Planned, protocol: str, progress: Progress) -> dict[str, Tensor]:
    start, scores, attack = time.perf_counter(), [], planned.attack
    if protocol == "paper":
        outcomes = paper_attack(attack, planned.against_input, progress)
    else:
        outcomes = attack.run(attack.scored, progress)
    shown: list[Tensor] = []
    for outcome in outcomes:
        shown += list(outcome.examples.attacked[: _SHOWN - len(shown)])
        scores.append(outcome.scores)
    seconds, indices = torch.tensor(time.perf_counter() - start), attack.scored[: len(shown)]
    examples = attack.measure(attack.inputs(indices), indices, torch.stack(shown)).examples
    return Scores.joined(scores).named() | examples.named() | {"seconds": seconds}


def _cell(folder: Path, file: str, planned: _Planned) -> Cell:
    attack = planned.attack
    scores, settings, goal = read_scores(folder / file), attack.settings, attack.problem.goal
    won = goal.succeeded(scores.score, scores.clean_score)
    return Cell(
        mode="universal" if settings.universal else "per-image",
        eps=attack.problem.threat.eps,
        objective=AUTHORS_OUTPUT if planned.against_input else settings.objective,
        distance=settings.distance,
        weighting=settings.weighting,
        images=len(scores),
        mean_damage=float(scores.damage.mean()),
        std_damage=float(scores.damage.std(correction=0)),
        mean_noise_damage=float(scores.noise_damage.mean()),
        seconds=float(read_tensors(folder / file)["seconds"]),
        file=file,
        mean_score=float(scores.score.mean()),
        std_score=float(scores.score.std(correction=0)),
        mean_noise_score=float(scores.noise_score.mean()),
        mean_gain=float(_gains(goal, scores).mean()),
        succeeded=None if won is None else int(won.sum()),
    )


def _gains(goal: Goal, stored: Scores) -> Tensor:
    won = goal.succeeded(stored.score, stored.clean_score)
    if goal.stops_at_threshold and won is not None:
        return won.float()
    return goal.sign * (stored.score - stored.clean_score)


def _summarise(
    job: Job, tracer: Tracer, grid: Grid, cells: Sequence[Cell], folder: Path
) -> Comparison:
    def gains_over(baselines: Sequence[str]) -> Iterator[Gain]:
        for mode, eps in itertools.product(grid.modes, job.budgets):
            here = [c for c in cells if (c.mode, c.eps, c.weighting) == (mode, eps, "kappa")]
            sides = [[c for c in here if c.objective in names] for names in (("alma",), baselines)]
            if all(sides):
                alma, baseline = (max(side, key=lambda cell: cell.mean_gain) for side in sides)
                pair = (_gains(job.goal, read_scores(folder / c.file)) for c in (alma, baseline))
                yield Gain(alma, baseline, paired_ratio(*pair))

    gains = tuple(gains_over(_BASELINES))
    has_theirs = any(cell.objective == AUTHORS_OUTPUT for cell in cells)
    as_published = tuple(gains_over(_AUTHORS_BASELINES)) if has_theirs else ()
    about = job.samples.are_pictures, job.conditioning(tracer), job.origin(tracer)
    return Comparison(files.FORMAT, grid.protocol, tuple(cells), gains, *about, as_published)


def _write_tables(job: Job, comparison: Comparison, store: RunStore) -> None:
    columns = [name for name in asdict(comparison.results[0]) if name != "file"]
    rows = [[getattr(cell, name) for name in columns] for cell in comparison.results]
    files.write_table(store.output("table.csv"), columns, rows)

    def per_image() -> Iterator[list[object]]:
        for cell, row in zip(comparison.results, rows, strict=True):
            stored = read_scores(store.folder / cell.file)
            listed = stored.index, stored.damage, stored.score, stored.clean_score
            for index, *figures in zip(*(values.tolist() for values in listed), strict=True):
                yield [*row[:5], index, job.samples.name(index), *figures]

    header = [*columns[:5], "index", "name", "damage", "score", "clean_score"]
    files.write_table(store.output(TABLE_FILE), header, per_image())

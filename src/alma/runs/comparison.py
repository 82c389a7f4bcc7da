"""Run objectives × distances × budgets with the same steps each, as the paper's experiments do."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from alma.analysis.conditioning import profile
from alma.errors import AlmaError, choose
from alma.model import Tracer, traced
from alma.progress import Progress, part_of, silent
from alma.results import Cell, Comparison, Gain
from alma.runs.audit import finish
from alma.runs.job import Job
from alma.runs.statistics import paired_ratio
from alma.search import Batches, Campaign, Settings
from alma.search.distances import DISTANCES
from alma.search.objectives import OBJECTIVES
from alma.search.paper_protocol import PaperAttack
from alma.search.universal import split
from alma.search.workers import Workers
from alma.store import files as storage
from alma.store import run_store as runs

MODES = ("universal", "per-image")
PROTOCOLS = ("standard", "paper")
_BASELINES = ("latent", "output")
_SHOWN = 3


@dataclass(frozen=True)
class Grid:
    objectives: tuple[str, ...] = (*OBJECTIVES, "auto")
    distances: tuple[str, ...] = tuple(DISTANCES)
    modes: tuple[str, ...] = MODES
    protocol: str = "standard"
    ablation: bool = True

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


def run_comparison(
    job: Job, grid: Grid, folder: Path, overwrite: bool, progress: Progress
) -> Comparison:
    if grid.protocol == "paper" and not (job.samples.bounded and job.settings.norm == "linf"):
        raise AlmaError("The paper's protocol is for images and L∞ budgets. Leave out --protocol.")
    if "universal" in grid.modes:
        split(len(job.samples), job.samples.values_each)  # refuses too few before any work
    with traced(job.model, job.samples.probe(), job.settings.encoder_only) as tracer:
        methods = list(grid.methods(job.settings, tracer.encoder_only))
        if not methods:
            raise AlmaError("None of these objectives suits this model and protocol. Add alma.")
        job.claim(tracer, folder, "compare", overwrite, **asdict(grid))
        plan = list(itertools.product(grid.modes, job.budgets, methods))
        batches, cells = Batches.suited_to(job.samples.shape, tracer.device, job.batch_size), []
        for number, (mode, eps, method) in enumerate(plan):
            settings = replace(method, universal=mode == "universal")
            file = f"progress/{job.budgets.index(eps):02}-{number:04}.safetensors"
            if not (folder / file).exists():
                campaign = Campaign(tracer, job.samples, settings, eps, batches)
                part = part_of(progress, number / len(plan), 1 / len(plan))
                storage.write_tensors(folder / file, _measure(campaign, grid.protocol, part))
            cells.append(_cell(folder, file, mode, eps, settings))
        comparison = _summarise(job, tracer, grid, cells, folder)
    _write_tables(job, comparison, folder)
    runs.write_result(folder / runs.SUMMARY_FILE, comparison)
    finish(folder)
    return comparison


def _measure(campaign: Campaign, protocol: str, progress: Progress) -> dict[str, Tensor]:
    start, scores = time.perf_counter(), []
    shown: list[Tensor] = []
    batches = (
        PaperAttack(campaign).run(progress)
        if protocol == "paper"
        else _standard(campaign, progress)
    )
    for attacked, damage, noise in batches:
        shown += list(attacked[: _SHOWN - len(shown)])
        scores.append((damage.cpu(), noise.cpu()))
    seconds = time.perf_counter() - start
    damage, noise = map(torch.cat, zip(*scores, strict=True))
    scorer, attacked = campaign.scorer(campaign.scored[: len(shown)]), torch.stack(shown)
    return {
        "index": torch.tensor(campaign.scored),
        "damage": damage,
        "noise_damage": noise,
        "seconds": torch.tensor(seconds),
        "original": scorer.clean,
        "original_output": scorer.reconstruct(scorer.clean),
        "attacked": attacked,
        "attacked_output": scorer.reconstruct(attacked),
    }


def _standard(campaign: Campaign, progress: Progress) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    if campaign.settings.universal:
        campaign.fit_shared(Workers(), progress)
    for batch in campaign.attack(campaign.scored, silent if campaign.shared else progress):
        yield batch.adversarial, batch.damage, batch.noise_damage


def _cell(folder: Path, file: str, mode: str, eps: float, settings: Settings) -> Cell:
    stored = storage.read_tensors(folder / file)
    damage = stored["damage"]
    figures = (
        damage.mean(),
        damage.std(correction=0),
        stored["noise_damage"].mean(),
        stored["seconds"],
    )
    mean, deviation, noise, seconds = map(float, figures)
    method = settings.objective, settings.distance, settings.weighting
    return Cell(mode, eps, *method, len(damage), mean, deviation, noise, seconds, file)


def _summarise(
    job: Job, tracer: Tracer, grid: Grid, cells: Sequence[Cell], folder: Path
) -> Comparison:
    gains = []
    for mode, eps in itertools.product(grid.modes, job.budgets):
        here = [c for c in cells if (c.mode, c.eps, c.weighting) == (mode, eps, "kappa")]
        sides = [[c for c in here if c.objective in names] for names in (("alma",), _BASELINES)]
        if all(sides):
            alma, baseline = (max(side, key=lambda cell: cell.mean_damage) for side in sides)
            damages = (storage.read_tensors(folder / c.file)["damage"] for c in (alma, baseline))
            gains.append(Gain(alma, baseline, paired_ratio(*damages)))
    conditioning = profile(
        tracer, job.samples.take([0]), job.settings.estimator, job.settings.kappa_cap
    )
    return Comparison(
        runs.FORMAT,
        grid.protocol,
        tuple(cells),
        tuple(gains),
        job.samples.are_pictures,
        conditioning,
        job.origin(tracer, "compare"),
    )


def _write_tables(job: Job, comparison: Comparison, folder: Path) -> None:
    columns = [name for name in asdict(comparison.results[0]) if name != "file"]
    rows = ([getattr(cell, name) for name in columns] for cell in comparison.results)
    runs.write_table(folder / "table.csv", columns, rows)

    def per_image() -> Iterator[list[object]]:
        for cell in comparison.results:
            stored = storage.read_tensors(folder / cell.file)
            for index, damage in zip(
                stored["index"].tolist(), stored["damage"].tolist(), strict=True
            ):
                yield [
                    *(getattr(cell, name) for name in columns[:5]),
                    index,
                    job.samples.name(index),
                    damage,
                ]

    runs.write_table(
        folder / runs.TABLE_FILE, [*columns[:5], "index", "name", "damage"], per_image()
    )

"""The files of an audit that have a row for each input: `images.csv`, and the attacked tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.auditing.job import Job
from alma.auditing.store import contents, files
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards

_FIGURES = ("damage", "noise_damage", "amplification", "input_error", "ssim", "png_damage", "psnr")
_ROWS_AT_ONCE = 4096


def squared_errors(job: Job, indices: Tensor, lengths: Tensor) -> Tensor:
    """Turn these inputs' distances into mean squared errors."""
    if not (job.samples.mixed or job.samples.windows):
        one = job.model.reconstructed(torch.empty(1, *job.samples.shape, device="meta"))
        return lengths.square() / one.numel()
    shapes = torch.tensor([job.samples.shape_of(index) for index in indices.tolist()])
    return lengths.square() / shapes.prod(1)


def write_listing(job: Job, store: RunStore) -> None:
    table, later = job.samples.table, ["score", "clean_score"]
    later += ["succeeded", "already"] * (job.goal.threshold is not None)
    later += ["delay"] * bool(job.samples.windows and not job.goal.higher_is_worse)
    later += ["clean_answer", "answer"] * bool(job.goal.classes)
    later += ["radius"] * job.threats[0].smallest
    later += ["win_rate"] * any(
        next(iter(s)).scores.win_rate is not None for s in _with_results(job, store)
    )
    later += ["proved", "bound"] * job.proving.prove
    header = ["index", "name", "eps", *_FIGURES, "method", *later]
    labels = (
        [f"{name} (label)" if name in header else name for name in table.label_names]
        if table
        else []
    )
    rows = (row for shards in _with_results(job, store) for row in _rows(job, shards, later))
    files.write_table(store.output(contents.TABLE_FILE), [*header, *labels], rows)


def _with_results(job: Job, store: RunStore) -> list[Shards]:
    every = (Shards(store, number, with_unfinished=True) for number in range(len(job.threats)))
    return [shards for shards in every if any(shards)]


def _rows(job: Job, shards: Shards, later: list[str]) -> Iterator[list[Any]]:
    scores, methods = shards.scores(), shards.methods()
    samples, goal, figures = job.samples, job.goal, scores.named()
    if job.has_psnr:
        figures["psnr"] = -10 * squared_errors(job, scores.index, scores.damage).log10()
    if (succeeded := goal.succeeded(scores.score, scores.clean_score)) is not None:
        figures |= {"succeeded": succeeded, "already": goal.met(scores.clean_score)}
    for first in range(0, len(methods), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        indices = scores.index[part].tolist()
        cells = {name: _cells(values[part]) for name, values in figures.items()}
        cells |= {"name": list(map(samples.name, indices)), "method": methods[part]}
        for name in ("clean_answer", "answer") if goal.classes else ():
            cells[name] = [goal.classes[number] for number in cells[name]]
        cells["eps"] = [job.budgets[shards.number]] * len(indices)
        names = ("index", "name", "eps", *_FIGURES, "method", *later)
        columns = (cells.get(name, [None] * len(indices)) for name in names)
        labels = samples.table.labels(indices) if samples.table else [[]] * len(indices)
        yield from ([*row, *own] for *row, own in zip(*columns, labels, strict=True))


def _cells(values: Tensor) -> list[Any]:
    """Write each figure with the fewest digits that give its float32 back."""
    if not values.is_floating_point():
        return values.long().tolist()
    return list(values.float().numpy().astype(str).astype(np.float64).tolist())


def write_attacked_tables(job: Job, store: RunStore) -> None:
    from alma.data.table.attacked_table import write_attacked  # Arrow is slow to import

    for shards in _with_results(job, store):
        number, threat = shards.number, job.threats[shards.number]
        batches = (
            (indices, threat.apply(job.samples.take(indices), indices, delta))
            for indices, delta in shards.in_order()
        )
        write_attacked(store.output(f"tables/{number:02}/attacked.csv"), job.samples, batches)

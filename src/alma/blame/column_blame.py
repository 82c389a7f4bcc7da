"""Which of a table's columns the attacks rely on."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from alma.blame.blame_results import ColumnUse
from alma.rows import marked
from alma.search.attack import Attack, Deltas
from alma.search.fidelity import column_axis


def column_uses(attack: Attack, indices: Sequence[int], deltas: Deltas) -> tuple[ColumnUse, ...]:
    """Reset each column to its clean value in turn, and measure how much gain the attack loses."""
    parts = list(attack.batches.over(indices, lambda rows: _by_column(attack, rows, deltas(rows))))
    largest, lost = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    table, uses = attack.samples.table, []
    for column in marked(largest.any(0)).tolist():
        sizes = largest[:, column][largest[:, column] > 0] * (table.std[column] if table else 1)
        name = table.names[column] if table else f"column {column}"
        share = float(lost[:, column].sum())
        uses.append(ColumnUse(name, len(sizes), float(sizes.mean()), float(sizes.max()), share))
    total = sum(use.share for use in uses) or 1
    ranked = sorted(uses, key=lambda use: -use.share)
    return tuple(replace(use, share=use.share / total) for use in ranked)


def _by_column(attack: Attack, indices: Sequence[int], delta: Tensor) -> tuple[Tensor, Tensor]:
    """Return inputs × columns: the largest change, and the share of the gain that needs it."""
    axis, problem, inputs = column_axis(attack), attack.problem, attack.inputs(indices)
    assert axis is not None
    axis, delta = (
        axis % (inputs.ndim - 1) + 1,
        problem.threat.apply(inputs, indices, delta) - inputs,
    )
    score = problem.scorer(inputs, indices, "columns")
    clean, attacked = score(inputs), score(inputs + delta)
    whole = problem.goal.gain(attacked, clean)
    largest = delta.abs().movedim(axis, 1).reshape(len(delta), delta.shape[axis], -1).amax(2)
    lost = torch.zeros_like(largest)
    for column in marked(largest.any(0)):
        without = problem.goal.gain(score(inputs + delta.index_fill(axis, column, 0)), clean)
        # Capped at each input's own gain, so that no extreme input speaks for all.
        lost[:, column] = ((whole - without) / whole.abs()).nan_to_num(0, 0, 0).clamp(0, 1)
    return largest, lost

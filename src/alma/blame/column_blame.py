"""Which of a table's columns the attacks rely on."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from alma.blame.blame_results import ColumnUse
from alma.search.attack import Attack
from alma.search.fidelity import column_axis


def column_uses(attack: Attack, indices: Sequence[int], delta: Tensor) -> tuple[ColumnUse, ...]:
    """Reset each column to its clean value in turn, and measure how much gain the attack loses."""
    axis, table, problem = column_axis(attack), attack.samples.table, attack.problem
    assert axis is not None
    inputs = attack.inputs(indices)
    delta = problem.threat.apply(inputs, indices, delta) - inputs
    goal = problem.goal
    clean = problem.clean(inputs, indices, indices, goal.wanted)

    @torch.no_grad()
    def gain(change: Tensor) -> Tensor:
        trace = clean.tracer.trace(inputs + change, problem.reading(goal.wanted, clean), indices)
        return goal.gain(goal.score(trace, clean), clean.score)

    whole, uses, axis = gain(delta), [], axis % (delta.ndim - 1) + 1
    for column, changes in enumerate(delta.abs().unbind(axis)):
        largest = changes.reshape(len(changes), -1).amax(1).cpu()
        if not largest.any():
            continue
        lost = whole - gain(delta.index_fill(axis, torch.tensor(column, device=delta.device), 0))
        # Capped at each input's own gain, so that no extreme input speaks for all.
        share = float((lost / whole.abs()).nan_to_num(0, 0, 0).clamp(0, 1).sum())
        sizes = largest[largest > 0] * (table.std[column] if table else 1)
        name = table.names[column] if table else f"column {column}"
        uses.append(ColumnUse(name, len(sizes), float(sizes.mean()), float(sizes.max()), share))
    total = sum(use.share for use in uses) or 1
    ranked = sorted(uses, key=lambda use: -use.share)
    return tuple(replace(use, share=use.share / total) for use in ranked)

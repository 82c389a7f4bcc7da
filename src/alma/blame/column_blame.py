"""Which of a table's columns the attacks rely on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from alma.blame.blame_results import ColumnUse, SwapUse
from alma.problem.threats.feasible_region import FeasibleRegion
from alma.rows import marked
from alma.search.attack import Attack, Deltas
from alma.search.fidelity import column_axis


def column_uses(attack: Attack, indices: Sequence[int], deltas: Deltas) -> tuple[ColumnUse, ...]:
    """Reset each column to its clean value in turn, and measure how much gain the attack loses.

    A one-hot category counts as one column.
    """
    named = _columns_of(attack)
    groups = [columns for _, columns in named]
    parts = attack.batches.over(indices, lambda rows: _by_group(attack, rows, deltas(rows), groups))
    largest, lost = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    uses = []
    for place in marked(largest.any(0)).tolist():
        name, share = named[place][0], float(lost[:, place].sum())
        sizes = largest[:, place][largest[:, place] > 0]
        uses.append(ColumnUse(name, len(sizes), float(sizes.mean()), float(sizes.max()), share))
    total = sum(use.share for use in uses) or 1
    ranked = sorted(uses, key=lambda use: -use.share)
    return tuple(replace(use, share=use.share / total) for use in ranked)


def swap_uses(attack: Attack, indices: Sequence[int], deltas: Deltas) -> tuple[SwapUse, ...]:
    threat, counts = attack.problem.threat, Counter[tuple[str, str, str]]()
    for index in indices if threat.category else ():
        clean = attack.inputs([index])
        rules, region = threat.rules_for(clean), threat.around(clean, [index])
        assert isinstance(region, FeasibleRegion) and region.swaps is not None
        swaps, categories = region.swaps, list(rules.categories)
        choices = swaps.chosen(deltas([index]).to(clean))
        before, after = swaps.columns_of(swaps.clean)[0], swaps.columns_of(choices)[0]
        made = {
            (categories[place], rules.names[before[time, place]], rules.names[after[time, place]])
            for time, place in (before != after).nonzero().tolist()
        }
        counts.update(sorted(made))
    return tuple(SwapUse(*swap, count) for swap, count in counts.most_common())


def _columns_of(attack: Attack) -> list[tuple[str, list[int]]]:
    """Return the name and the columns of each category, and of each other column."""
    table, axis = attack.samples.table, column_axis(attack)
    assert axis is not None
    width = attack.samples.shape[axis]
    names = table.names if table else [f"column {column}" for column in range(width)]
    categories: dict[str, list[int]] = {}
    others = []
    for column, category in enumerate(attack.problem.threat.category or [""] * width):
        if category:
            categories.setdefault(category, []).append(column)
        else:
            others.append((names[column], [column]))
    return [*others, *categories.items()]


def _by_group(
    attack: Attack, indices: Sequence[int], delta: Tensor, groups: Sequence[list[int]]
) -> tuple[Tensor, Tensor]:
    """Return inputs × groups: the largest change, and the share of the gain that needs it."""
    axis, problem, inputs = column_axis(attack), attack.problem, attack.inputs(indices)
    assert axis is not None
    axis = axis % (inputs.ndim - 1) + 1
    delta = problem.threat.apply(inputs, indices, delta) - inputs
    score = problem.scorer(inputs, indices, "columns")
    clean, attacked = score(inputs), score(inputs + delta)
    whole = problem.goal.gain(attacked, clean)
    sizes = delta.abs().movedim(axis, 1).reshape(len(delta), delta.shape[axis], -1).amax(2)
    if table := attack.samples.table:
        sizes = sizes * table.std.to(sizes)
    largest = torch.stack([sizes[:, columns].amax(1) for columns in groups], 1)
    lost = torch.zeros_like(largest)
    for place in marked(largest.any(0)).tolist():
        reset = delta.index_fill(axis, torch.tensor(groups[place], device=delta.device), 0)
        without = problem.goal.gain(score(inputs + reset), clean)
        # Capped at each input's own gain, so that no extreme input speaks for all.
        lost[:, place] = ((whole - without) / whole.abs()).nan_to_num(0, 0, 0).clamp(0, 1)
    return largest, lost

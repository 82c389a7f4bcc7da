"""Sort a log's windows into faults and normal running, and hold some of each out of training."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alma.data import Samples, Table
from alma.errors import AlmaError
from alma.problem.goals.alarms import Alarm

_BLOCKS = 40
"""Normal running is cut into about so many stretches."""
_HELD_OUT = 4
"""One in so many incidents and stretches is held out, starting with the second."""


class Stretch(NamedTuple):
    """Windows in a row, by their numbers among those `with_normal`."""

    windows: range
    is_fault: bool
    is_held_out: bool


@dataclass(frozen=True)
class LabelledLog:
    """No two stretches share a row, and so nothing that is held out is trained on."""

    stretches: Sequence[Stretch]
    held_out: list[int]
    """The numbers of the incidents."""


def with_normal(windows: Samples, normal: Samples | None) -> Samples:
    """Return the log's windows, followed by those of the normal data."""
    if normal is None:
        return windows

    def read(indices: Sequence[int]) -> Tensor:
        numbers, found = np.asarray(indices), torch.empty(len(indices), *windows.shape)
        for part, first in ((windows, 0), (normal, len(windows))):
            own = (first <= numbers) & (numbers < first + len(part))
            if own.any():
                found[torch.from_numpy(own)] = part.read((numbers[own] - first).tolist())
        return found

    return replace(windows, count=len(windows) + len(normal), read=read, name=str)


def labelled(
    incidents: Samples, normal: Samples | None, goal: Alarm, scores: Tensor
) -> LabelledLog:
    """`scores` are those of the windows `with_normal`."""
    table, windows = incidents.incidents, incidents.for_model
    spans = [range(first, last + 1) for first, last in table.own.tolist()]
    faults = [bool(alarms_of(goal, scores[span.start : span.stop]).any()) for span in spans]
    attacked = [n for n, is_fault in enumerate(faults) if is_fault != goal.higher_is_worse]
    if len(attacked) < 2:
        raise AlmaError(
            f"The table has {len(attacked)} {goal.phrases.candidates}. A defence is tested on "
            "some that it was not trained on, so it needs two, and works with dozens. Give more."
        )
    others = sorted(set(range(len(spans))) - set(attacked))
    if normal is not None and not goal.higher_is_worse:
        others = []  # which may be faults that the detector misses
    held_out = {*attacked[1::_HELD_OUT], *others[1::_HELD_OUT]}
    stretches = [Stretch(spans[n], faults[n], n in held_out) for n in (*attacked, *others)]
    if not goal.higher_is_worse and table.group_place is None:
        stretches += _blocks(list(_between(table.watched, len(windows))), table, goal)
    if normal is not None and normal.table is not None:
        stretches += _blocks(list(_groups(normal.table, len(windows))), table, goal)
    if {s.is_held_out for s in stretches if not s.is_fault} != {True, False}:
        raise AlmaError(
            "A defence must not raise more false alarms, and needs normal running to learn and "
            "to check that. Give a table of it as --normal."
        )
    return LabelledLog(stretches, attacked[1::_HELD_OUT])


def alarms_of(goal: Alarm, scores: Tensor) -> Tensor:
    """Tell for each value of one stretch's series whether it is an alarm."""
    assert goal.threshold is not None
    series = goal.rule.series(scores[None], torch.tensor([len(scores)]))[0]
    return series[~series.isneginf()] > goal.threshold


def _between(watched: np.ndarray, count: int) -> Iterator[range]:
    firsts, ends = [0, *(watched[:, 1] + 1).tolist()], [*watched[:, 0].tolist(), count]
    return (range(first, end) for first, end in zip(firsts, ends, strict=True))


def _groups(table: Table, offset: int) -> Iterator[range]:
    firsts = (np.flatnonzero(np.diff(table.groups, prepend=-1)) + offset).tolist()
    ends = [*firsts[1:], offset + len(table.groups)]
    return (range(first, end) for first, end in zip(firsts, ends, strict=True))


def _blocks(runs: list[range], table: Table, goal: Alarm) -> list[Stretch]:
    """Cut normal running into stretches, with gaps so that they share no row."""
    gap, span = math.ceil((table.window or 1) / table.stride) - 1, goal.rule.span or 1
    length = max(sum(map(len, runs)) // _BLOCKS, 4 * (gap + span))
    blocks = [
        run[first : first + length - gap] for run in runs for first in range(0, len(run), length)
    ]
    blocks = [block for block in blocks if len(block) >= span]
    return [Stretch(block, False, n % _HELD_OUT == 1) for n, block in enumerate(blocks)]

"""Fit a threat's categories and constraints to the data, and refuse those that cannot hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError
from alma.problem.threats.row_rules import RowRules
from alma.problem.threats.threat import Threat
from alma.problem.threats.units import Units, as_rows
from alma.problem.threats.written_rows import WrittenRows
from alma.text import listed

_INFEASIBLE = 2
"""SciPy's status of a linear program that has no solution."""


def with_row_rules(threat: Threat, samples: Samples, column_axis: int | None) -> Threat:
    if len(samples.shape) > 2 or samples.sample_rate:
        raise AlmaError("category and constraints are for rows, and windows of rows. Omit them.")
    if threat.constraints and type(threat).project is not Threat.project:
        raise AlmaError(
            f"The constraints could undo what {type(threat).__name__}.project allows. Keep them "
            "in that method too, and omit them here."
        )
    # A row's columns are its last axis, and stay so when rows are stacked in time.
    threat = replace(threat, column_axis=column_axis if len(samples.shape) == 2 else None)
    if table := samples.table:
        units = Units(table.names, tuple(table.mean.tolist()), tuple(table.std.tolist()))
        threat = replace(threat, units=units)
    like = torch.empty(1, *samples.shape)
    rules = threat.rules_for(like)
    low, high, increment = _in_file_units(threat, like)
    _require_whole_swaps(rules, increment)
    _require_agreement(rules, low, high)
    first = 0
    for chunk in samples.chunks() if rules.categories else ():
        require_one_hot(threat, chunk, range(first, first + len(chunk)), _row_namer(samples))
        first += len(chunk)
    return threat


def with_exact_rows(samples: Samples, threat: Threat) -> Samples:
    """Let a table write its attacked rows so that they keep the constraints as text."""
    if samples.table is None or threat.constraints is None:
        return samples
    like = torch.empty(1, *samples.shape)
    low, high, increment = _in_file_units(threat, like)
    own = samples.table.columns
    if np.isfinite([own.low, own.high]).any():  # which scaling there and back has rounded
        low, high = torch.tensor(own.low), torch.tensor(own.high)
    if own.steps.any():
        increment = torch.tensor(own.steps)
    mend = WrittenRows(threat.rules_for(like), low, high, increment)
    return replace(samples, table=replace(samples.table, mend=mend))


def require_one_hot(
    threat: Threat,
    batch: Tensor,
    indices: Sequence[int],
    row_name: Callable[[int, int], str] = lambda index, time: f"input {index}",
) -> None:
    """`row_name` is given an input's index, and a row's place in its time."""
    rules, rows = threat.rules_for(batch), as_rows(batch.cpu(), threat.axis_in(batch))
    is_on, is_off = (rows == rules.level(value).to(rows) for value in (1, 0))
    for category, columns in rules.categories.items():
        ones, zeros = is_on[..., columns], is_off[..., columns]
        wrong = (ones.sum(-1) != 1) | ~(ones | zeros).all(-1)
        if not wrong.any():
            continue
        place, time = wrong.nonzero()[0].tolist()
        values = rows[place, time] * rules.std + rules.mean
        found = [
            f"{rules.names[c]!r} is {values[c]:.6g}" for c in columns if not is_off[place, time, c]
        ]
        names = listed([rules.names[column] for column in columns])
        raise AlmaError(
            f"In {row_name(indices[place], time)}, the category {category!r} is not one-hot: "
            f"{', '.join(found[:4]) or f'all of {names} are 0'}. "
            "Give it a 1 in one column, and 0 in the others."
        )


def _row_namer(samples: Samples) -> Callable[[int, int], str]:
    def name(index: int, time: int) -> str:
        if samples.table is not None:
            return f"row {samples.table.rows_of([index])[0, time] + 1}"
        if len(samples.shape) == 2:
            return f"row {time} of input {samples.name(index)}"
        return f"input {samples.name(index)}"

    return name


def _in_file_units(threat: Threat, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each column's lowest low, highest high and largest increment."""
    rules = threat.rules_for(like)

    def largest(limit: Tensor) -> Tensor:
        spread = limit.expand(torch.broadcast_shapes(limit.shape, like.shape))
        return as_rows(spread, threat.axis_in(like)).amax((0, 1)) * rules.std

    low, high = threat.bounds or (torch.tensor(-torch.inf), torch.tensor(torch.inf))
    increment = torch.zeros(()) if threat.increment is None else threat.increment
    return rules.mean - largest(-low), rules.mean + largest(high), largest(increment)


def _require_whole_swaps(rules: RowRules, increment: Tensor) -> None:
    for category, columns in rules.categories.items():
        for column in columns:
            step = float(increment[column])
            if step > 0 and abs(round(1 / step) * step - 1) > 1e-6:
                raise AlmaError(
                    f"The column {rules.names[column]!r} has an increment of {step:g}, and so "
                    f"cannot go from 0 to 1 as its category {category!r} needs. Give it 1, or none."
                )


def _require_agreement(rules: RowRules, low: Tensor, high: Tensor) -> None:
    """Name the first constraint that no row can keep, beside the ranges and those before it."""
    if not rules.constraints:
        return
    from scipy.optimize import Bounds, LinearConstraint, milp  # which is slow to import

    width, known = len(rules.names), []
    lows, highs = low.numpy().copy(), high.numpy().copy()
    for columns in rules.categories.values():
        known.append(LinearConstraint(np.isin(np.arange(width), columns), 1, 1))
        lows[columns], highs[columns] = 0, 1
    for rule in rules.constraints:
        row = [rule.coefficients.get(column, 0) for column in range(width)]
        known.append(LinearConstraint(row, rule.least, rule.most))
        if (
            milp(np.zeros(width), constraints=known, bounds=Bounds(lows, highs)).status
            == _INFEASIBLE
        ):
            names = listed([rules.names[column] for column in rule.coefficients])
            raise AlmaError(
                f"No row can keep the constraint {rule.text!r}: it contradicts the range or the "
                f"category of {names}, or a constraint before it. Correct one of them."
            )

"""Changes of the size and kind by which inputs differ anyway, to set an attack against."""

import math

import torch
from torch import Tensor

from alma.rows import generator_for

_DRAWS = 24
_MOST_PASSES = 4
_FEWEST_DISTINCT = 4


def naturally_changed(clean: Tensor, others: Tensor | None) -> list[Tensor]:
    """Return copies of `clean`, each row moved by the difference between two inputs.

    A move to another input would always lead towards the mean. A ReLU passes less
    of that than of any small change, so every ReLU would seem to amplify the attack.
    """
    pool = _distinct(clean if others is None else torch.cat([clean, others.to(clean)]))
    passes = min(math.ceil(_DRAWS / len(clean)), _MOST_PASSES)
    generator, shape = generator_for("natural"), (passes, len(clean))
    first = torch.randint(len(pool), shape, generator=generator)
    second = (first + torch.randint(1, len(pool), shape, generator=generator)) % len(pool)
    low, high = pool.aminmax()  # a model need not accept what lies outside
    return [
        (clean + pool[a] - pool[b]).clamp(low, high) for a, b in zip(first, second, strict=True)
    ]


def _distinct(rows: Tensor) -> Tensor:
    """Leave out repeats. Where too few rows remain, shifted copies stand in for other inputs."""
    repeats = [any(torch.equal(row, other) for other in rows[:i]) for i, row in enumerate(rows)]
    rows = rows[~torch.tensor(repeats)]
    if len(rows) >= _FEWEST_DISTINCT:
        return rows
    # The first axis of a picture or a signal is its channels, which do not resemble each other.
    axes = tuple(range(min(2, rows.ndim - 1), rows.ndim))
    shifted = [
        rows.roll([math.ceil(rows.shape[axis] * step / 9) for axis in axes], axes)[step % len(rows)]
        for step in range(1, 9)
    ]
    return torch.cat([rows, torch.stack(shifted)])

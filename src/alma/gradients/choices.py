"""Smooth stand-ins for picking: nearest codes, look-ups, one-hot masks and top-k."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from alma.gradients.sites import Movement, Site

PICKS = {"argmax": 1, "max": 1, "amax": 1, "argmin": -1, "min": -1, "amin": -1}
"""Reductions to one winner, and the sign that makes the winner the largest."""
RANKINGS = frozenset({"topk", "sort", "argsort"})
REARRANGING = frozenset(
    """view reshape flatten unflatten squeeze unsqueeze permute transpose t T movedim contiguous
    expand expand_as repeat view_as reshape_as getitem select slice unbind clone detach
    data""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Choice:
    """Indices that each picked one of K options.

    `weights()` is the M × K table of soft picks, made only if a look-up needs it. `slots` has the
    indices' shape, and holds each index's row in that table, so reshaping one reshapes the other.
    """

    weights: Callable[[], Tensor]
    slots: Tensor

    def one_hot(self) -> Tensor:
        return self.weights()[self.slots]

    def as_number(self) -> Tensor:
        weights = self.weights()
        options = torch.arange(weights.shape[1], device=weights.device, dtype=weights.dtype)
        return (weights @ options)[self.slots]

    def mixed(self, table: Tensor, dim: int) -> Tensor:
        """Return a table in which looking up `slots` gives the soft picks of `table`."""
        return torch.tensordot(self.weights(), table.to(self.weights()), ([1], [dim])).movedim(
            0, dim
        )


@dataclass(frozen=True)
class SortedIndices:
    """Indices from sorting `scores` along `dim`, or any slice of them."""

    scores: Tensor
    dim: int
    width: Callable[[int], Tensor | None]
    """The surrogate's width for the boundary after so many of the highest scores."""
    report: Callable[[Tensor], Tensor]

    def membership(self, indices: Tensor) -> Tensor | None:
        """Return each score's soft share in being among `indices`."""
        count, scores = indices.shape[self.dim], self.scores
        if count >= scores.shape[self.dim]:
            return None
        width, end = self.width(count), self._end(indices)
        if width is None:
            return None
        ranked = (scores.detach() * end).topk(count + 1, self.dim).values
        edge = ranked.narrow(self.dim, count - 1, 2).mean(self.dim, keepdim=True)
        return self.report(torch.addcmul(-edge / width, scores, end / width).sigmoid_())

    def as_choice(self, indices: Tensor) -> Choice:
        """Read single indices as the winners."""
        kept = indices if indices.ndim == self.scores.ndim else indices.unsqueeze(self.dim)
        scores = self.scores * self._end(kept)
        return choice_among(scores, self.dim, indices, lambda: self.width(1), self.report)

    def _end(self, indices: Tensor) -> Tensor:
        """Return 1 where `indices` are from the high end of the scores, and -1 for the low."""
        scores = self.scores.detach()
        return (scores.gather(self.dim, indices).mean() - scores.mean()).sign()


def choice_among(
    scores: Tensor,
    dim: int,
    indices: Tensor,
    width: Callable[[], Tensor | None],
    report: Callable[[Tensor], Tensor],
) -> Choice:
    @cache
    def weights() -> Tensor:
        scale = width()
        soft = soft_winner(scores if scale is None else scores / scale, dim)
        return report(soft.movedim(dim, -1).reshape(-1, scores.shape[dim]))

    slots = torch.arange(indices.numel(), device=indices.device).reshape(indices.shape)
    return Choice(weights, slots)


def soft_winner(logits: Tensor, dim: int) -> Tensor:
    # Far-off options would get subnormal weights, which CPUs multiply a hundred times slower.
    return (logits - logits.detach().amax(dim, keepdim=True)).clamp(min=-30).softmax(dim)


def lead_movement(dim: int, rank: int = 1) -> Movement:
    """Measure scores by the change in the lead of the `rank`-th highest over the next."""

    def movement(clean: Tensor, noisy: Tensor) -> Tensor:
        rivals = clean.topk(rank + 1, dim).indices.narrow(dim, rank - 1, 2)
        return (noisy - clean).gather(dim, rivals).diff(dim=dim) / 2**0.5

    return movement


def tempered_softmax(
    site: Site, logits: Tensor, dim: int = -1, *_: Any, **__: Any
) -> Tensor | None:
    """Warm a softmax that is so cold that it acts as an argmax."""
    if dim is None or logits.shape[dim] < 2:
        return None

    def blocked(movement: float) -> bool:
        return movement > 1 and bool(logits.softmax(dim).amax(dim).mean() > 0.8)

    width = site.width(logits, lead_movement(dim), blocked)
    return None if width is None else soft_winner(logits / width.clamp(min=1), dim)


def join(
    func: Callable[..., Tensor], choices: Sequence[Choice], *args: Any, **kwargs: Any
) -> Choice:
    """Stack or concatenate choices among equally many options."""
    slots, offset = [], 0
    for choice in choices:
        slots.append(choice.slots + offset)
        offset += len(choice.weights())
    weights = cache(partial(torch.cat, [choice.weights() for choice in choices]))
    return replace(choices[0], weights=weights, slots=func(slots, *args, **kwargs))


def _indexed(table: Tensor, index: Any) -> Tensor | None:
    parts = index if isinstance(index, tuple) else (index,)
    place = next((i for i, part in enumerate(parts) if isinstance(part, Choice)), None)
    if place is None:
        return None
    if any(part is Ellipsis for part in parts[:place]):
        dim = table.ndim - sum(part is not None for part in parts[place:])
    else:
        dim = sum(part is not None for part in parts[:place])
    choice = parts[place]
    return choice.mixed(table, dim)[(*parts[:place], choice.slots, *parts[place + 1 :])]


def _gathered(table: Tensor, dim: int, index: Choice) -> Tensor:
    dim %= table.ndim
    slots = index.slots
    # An index that is merely expanded along the other axes still has one row of weights per pick.
    for axis in range(slots.ndim):
        slots = slots.narrow(axis, 0, 1) if slots.stride(axis) == 0 else slots
    options = table.unsqueeze(-1).transpose(dim, -1).to(index.weights())
    return torch.einsum("...k,...k->...", index.weights()[slots], options)


def _embedded(index: Choice, table: Tensor, *_: Any, **__: Any) -> Tensor:
    return index.mixed(table, 0)[index.slots]


def _selected(table: Tensor, dim: int, index: Choice) -> Tensor:
    return index.mixed(table, dim).index_select(dim, index.slots)


def _one_hot(index: Choice, *_: Any, **__: Any) -> Tensor:
    return index.one_hot()


LOOKUPS: dict[str, Callable[..., Tensor | None]] = {
    "getitem": _indexed,
    "embedding": _embedded,
    "index_select": _selected,
    "gather": _gathered,
    "take_along_dim": lambda table, index, dim: _gathered(table, dim, index),
    "take": lambda table, index: _embedded(index, table.flatten()),
    "one_hot": _one_hot,
}
"""What operations that read a table at a `Choice` become."""


def interpolated(table: Tensor, index: Tensor, position: Tensor) -> Tensor:
    """Read `table` at a rounded `position`, sloping towards the neighbouring entries."""
    before, after = (index - 1).clamp(min=0), (index + 1).clamp(max=len(table) - 1)
    offset = (position - index).reshape(*index.shape, *[1] * (table.ndim - 1))
    here = table[index]
    return here + offset * torch.where(offset > 0, table[after] - here, here - table[before])

"""Smooth versions of picked indices: one winner among options, or the top few of a sort."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from alma.gradients.sites import Movement, Site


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
    """Passes a soft result through, and notes that this surrogate was used. See `Site.reporter`."""

    def membership(self, indices: Tensor) -> Tensor | None:
        """Return a smooth mask: for each score, from 0 to 1, whether it is among `indices`."""
        count = indices.shape[self.dim]
        scores = self.scores
        if count >= scores.shape[self.dim]:
            return None
        width = self.width(count)
        if width is None:
            return None
        end = self._end(indices)
        ranked = (scores.detach() * end).topk(count + 1, self.dim).values
        edge = ranked.narrow(self.dim, count - 1, 2).mean(self.dim, keepdim=True)
        return self.report(torch.addcmul(-edge / width, scores, end / width).sigmoid_())

    def as_choice(self, indices: Tensor) -> Choice:
        """Treat `indices`, which hold one rank along `dim`, as the winners of an argmax."""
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
    """Describe `indices` as a softmax of `scores`, at a temperature of `width()`."""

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
    """Return a `Movement` that measures how noise changes the gap between the `rank`-th highest
    score and the next, since that gap decides the pick."""

    def movement(clean: Tensor, noisy: Tensor) -> Tensor:
        rivals = clean.topk(rank + 1, dim).indices.narrow(dim, rank - 1, 2)
        return (noisy - clean).gather(dim, rivals).diff(dim=dim) / 2**0.5

    return movement


def tempered_softmax(
    site: Site, logits: Tensor, dim: int = -1, *_: Any, **__: Any
) -> Tensor | None:
    """Raise the temperature of a softmax that is so peaked that it acts as an argmax."""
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

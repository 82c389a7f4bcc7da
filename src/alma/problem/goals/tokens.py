"""A tokeniser's question: how many of its codes can be flipped?"""

import copy
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from alma.data import Samples
from alma.gradients.codes import Codes, find_codes
from alma.gradients.decisions import Decision
from alma.model import Trace, Tracer, Wanted
from alma.problem.goals.goal import Clean, Goal
from alma.problem.goals.words import Phrases
from alma.rows import row_mean, spread

_WIDTH = 0.5
"""The width of the sigmoid that stands in for a code's flip in the loss, as a share of how far the
attack has moved the codes' margins."""


class Tokens(Goal):
    """Raise the share of positions whose discrete code differs from the clean input's.

    A position counts once, whether one or all of its channels or residual stages flip. The codes
    are the choices that decide the model's output, or with `at`, that submodule's output.
    """

    name, quantity, unit = "tokens", "share of flipped tokens", ""
    is_share = True
    phrases = Phrases(verdict="{change} flips {attacked} of the tokens.", label="tokens flipped")
    _codes: Codes

    def __init__(self, at: str | None = None, threshold: float | None = None) -> None:
        super().__init__(threshold)
        self.at = at

    def fitted(self, tracer: Tracer, samples: Samples) -> Goal:
        goal = copy.copy(self)
        goal._codes = find_codes(tracer.direct(), samples.probe().to(tracer.device), self.at)
        goal.wanted = Wanted(output=False, watch=goal._codes.watching)
        goal.notes = (goal._codes.description,)
        return goal

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return torch.cat([grid.flatten(1) for grid in self._flips(attacked, clean)], 1).mean(1)

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        """Count the flips smoothly, so that the steps go to the codes that are within reach."""
        grids = self._by_position(attacked, clean, _chance_of_flip)
        return torch.cat([grid.flatten(1) for grid in grids], 1).mean(1)

    def details(self, attacked: Trace, clean: Clean) -> dict[str, Tensor]:
        finest = max(self._flips(attacked, clean), key=Tensor.numel)
        return {"flipped": _drawn(finest, clean.input.shape)}

    def _flips(self, attacked: Trace, clean: Clean) -> list[Tensor]:
        return self._by_position(
            attacked, clean, lambda kind, now, before: (kind.code(now) != kind.code(before)).float()
        )

    def _by_position(
        self, attacked: Trace, clean: Clean, flip: Callable[[Decision, Tensor, Tensor], Tensor]
    ) -> list[Tensor]:
        """Return the chance that any code of a position flips, for each grid of positions."""
        grids, count = defaultdict(list), len(clean.input)
        for site, *values in zip(self._codes.sites, attacked.watched, clean.watched, strict=True):
            flips = site.by_position(flip(site.kind, *(site.rows(v, count) for v in values)))
            grids[flips.shape[1:-1]].append(flips)
        return [1 - (1 - torch.cat(parts, -1)).prod(-1) for parts in grids.values()]


def _drawn(flips: Tensor, shape: torch.Size) -> Tensor:
    """Lay each input's positions over the input: inputs × 1 × its height and width, or length."""
    count, sides = flips[0].numel(), shape[2:] or shape[1:]
    if len(sides) != 2:
        return interpolate(flips.reshape(len(flips), 1, count), sides[-1])
    tall = flips.shape[1] if flips.ndim == 3 else round((count * sides[0] / sides[1]) ** 0.5)
    return interpolate(
        flips.reshape(len(flips), 1, tall if count % (tall or 1) == 0 < tall else 1, -1), sides
    )


def _chance_of_flip(kind: Decision, now: Tensor, before: Tensor) -> Tensor:
    code = kind.code(before)
    margin = kind.margin(now.float(), code)
    moved = row_mean((margin.detach() - kind.margin(before.float(), code)).square()).sqrt()
    return (margin / spread(_WIDTH * moved + 1e-12, margin)).sigmoid()

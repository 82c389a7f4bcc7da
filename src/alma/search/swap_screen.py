"""Try swaps of category one pass at a time, with no gradient, and list the most promising."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alma.problem.threats.feasible_region import FeasibleRegion
from alma.rows import marked, spread
from alma.search.batch import Batch
from alma.search.best import Best, unfinished


class Listed(NamedTuple):
    choices: Tensor
    is_new: Tensor
    """The inputs for which these choices were found. The others had fewer to offer."""


class _Move(NamedTuple):
    """Give one category another member, for a stretch of time."""

    stretch: slice
    category: int
    place: int


class SwapScreen:
    """A run costs each input at most `tries` passes.

    An input with no more combinations than that tries them all. Any other changes one category at
    a time and keeps what gains: first for all its rows in time, then for ever shorter stretches.
    """

    def __init__(self, batch: Batch, tries: int) -> None:
        region = batch.region
        assert isinstance(region, FeasibleRegion) and region.swaps is not None
        self._batch, self._tries, self.swaps = batch, tries, region.swaps
        self._combinations, place_values = self.swaps.numbering()
        self._is_small = self._combinations <= tries
        # A combination's number has a digit for each choice, and these are the digits' values.
        self._digits = place_values.clamp(max=tries).long()
        sizes = [len(set(members)) for members in self.swaps.members.tolist()]
        moves = list(itertools.islice(_moves(self.swaps.clean.shape[1], sizes), 16 * tries))
        self._each_run, self._moves = min(len(moves), tries), itertools.cycle(moves)

    def run(
        self, best: Best, count: int = 0, taken: Sequence[Tensor] = ()
    ) -> tuple[Best, list[Listed]]:
        """Improve on `best`, and list each input's `count` best choices that are not `taken`."""
        shortlist = _Shortlist(self.swaps.clean, count, taken)
        for number in range(int(self._combinations.where(self._is_small, 0).max())):
            choices = self.swaps.nth((number // self._digits).view_as(self.swaps.clean))
            wanted = self._is_small & (number < self._combinations)
            best = self._tried(best, choices, wanted, shortlist)
        for move in itertools.islice(self._moves, self._each_run * (not self._is_small.all())):
            best = self._tried(best, self._after(move, best), ~self._is_small, shortlist)
        return best, shortlist.ranked()

    def _after(self, move: _Move, best: Best) -> Tensor:
        def moved(choices: Tensor) -> Tensor:
            wished, slots = choices.clone(), (slice(None), move.stretch, move.category)
            is_allowed = self.swaps.allowed[(*slots, move.place)]
            wished[slots] = wished[slots].masked_fill(is_allowed, move.place)
            return wished

        choices = moved(self.swaps.chosen(best.delta))
        return choices.where(spread(self._fits(choices), choices), moved(self.swaps.clean))

    def _fits(self, choices: Tensor) -> Tensor:
        return self.swaps.swapped(choices).sum(1) <= (self._batch.region.max_changed or math.inf)

    def _tried(self, best: Best, choices: Tensor, wanted: Tensor, shortlist: "_Shortlist") -> Best:
        is_other = (choices != self.swaps.chosen(best.delta)).flatten(1).any(1)
        rows = marked(wanted & is_other & self._fits(choices) & unfinished(best, self._batch.stops))
        if not len(rows):
            return best
        part = self._batch.select(rows)
        delta = part.region.legal(self.swaps.making(choices, best.delta)[rows])
        found = Best(delta, part.judge(delta))
        shortlist.offer(rows, choices[rows], found.gain)
        return best.keep_rows(rows, found)


class _Shortlist:
    def __init__(self, clean: Tensor, count: int, taken: Sequence[Tensor]) -> None:
        """Free places hold the clean choices, which are never worth listing."""
        self._choices = torch.stack([*[clean] * count, *taken, clean])
        self._gains = torch.full((count, len(clean)), -math.inf, device=clean.device).double()

    def offer(self, rows: Tensor, choices: Tensor, gains: Tensor) -> None:
        if not len(self._gains):
            return
        is_known = (self._choices[:, rows] == choices).flatten(2).all(2).any(0)
        least, places = self._gains[:, rows].min(0)
        enters = ~is_known & (gains > least)
        self._choices[places[enters], rows[enters]] = choices[enters]
        self._gains[places[enters], rows[enters]] = gains[enters].double()

    def ranked(self) -> list[Listed]:
        gains, order = self._gains.sort(dim=0, descending=True, stable=True)
        rows = torch.arange(gains.shape[1], device=gains.device)
        pairs = zip(order, gains, strict=True)
        return [Listed(self._choices[places, rows], own > -math.inf) for places, own in pairs]


def _moves(time: int, sizes: Sequence[int]) -> Iterator[_Move]:
    length = time
    while True:
        for start in range(0, time, length):
            for category, size in enumerate(sizes):
                for place in range(size):
                    yield _Move(slice(start, start + length), category, place)
        if length == 1:
            return
        length = math.ceil(length / 2)

"""Locate a blocker that no rule recognised, by testing the gradient at each layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma.gradients.trials import BLIND, Trial, attempt
from alma.model import Trace, Tracer, Wanted
from alma.model.layout import Tap
from alma.model.memory import parts
from alma.model.nested import map_tensors
from alma.model.tracer import tapping

_MOST_SUSPECTS = 8


class Layers:
    """Tests a model's layers. `run` makes a pass, with repairs if the diagnosis found any."""

    def __init__(
        self,
        tracer: Tracer,
        clean: Tensor,
        noisy: Tensor,
        whole: bool,
        run: Callable[[Tensor, Wanted], Trace],
    ) -> None:
        self._tracer, self._clean, self._noisy, self._run = tracer, clean, noisy, run
        self._taps = tracer.layers(whole)
        self._wanted = Wanted(output=whole, layers=bool(self._taps))
        self._kept: dict[int, Tensor] = {}

    def first_blind(self) -> str:
        """Name the first layer whose change under noise the gradient fails to predict, if any."""
        low, high = 0, len(self._taps)
        while low < high:
            middle = (low + high) // 2
            trial = self._trial(middle)
            blind = trial is None or not trial.flows or trial.predicted < BLIND
            low, high = (low, middle) if blind else (middle + 1, high)
        return self._taps[low].name if low < len(self._taps) else ""

    def start_of_dead_branch(self) -> str | None:
        """Find a layer that noise changes but that has no gradient with respect to the input.

        A skip connection around such a layer can make the whole model's gradient look sound.
        """
        depths, count = range(len(self._taps)), parts()
        found = [self._examined(depths[first::count]) for first in depths[:count]]
        moved, live, unreached = ({d for part in found for d in part[i]} for i in range(3))
        # Such a layer has no graph, or follows one that the output's gradient does not reach.
        suspects = [
            depth
            for depth in sorted(moved)
            if depth not in live
            or (depth - 1 in unreached and not self._taps[depth - 1].overwritten)
        ]
        for depth in sorted(suspects, key=unreached.__contains__)[:_MOST_SUSPECTS]:
            if (
                (trial := self._trial(depth)) is not None
                and not trial.flows
                and self._matters(depth)
            ):
                return self._taps[depth].name
        return None

    def _examined(self, depths: range) -> tuple[list[int], list[int], list[int]]:
        """Return three lists of depths: moved by noise, with a graph, and with a zero gradient."""
        reference = self._reference(depths)
        trace = self._run(
            self._noisy.clone().requires_grad_(), replace(self._wanted, depths=depths)
        )
        layers = dict(zip(depths, trace.layers, strict=True))
        moved = [d for d in depths if _differ(layers[d].detach(), reference[d])]
        live = [d for d in depths if layers[d].requires_grad]
        if not (live and all(end.requires_grad for end in trace.ends)):
            return moved, live, []
        total = torch.stack([end.square().sum() for end in trace.ends]).sum()
        slopes = torch.autograd.grad(total, [layers[d] for d in live], allow_unused=True)
        unreached = [d for d, s in zip(live, slopes, strict=True) if s is None or not s.any()]
        return moved, live, unreached

    @torch.no_grad()
    def _reference(self, depths: range) -> dict[int, Tensor]:
        """Return the clean values of at least these layers."""
        if not all(depth in self._kept for depth in depths):
            self._kept.clear()
            wanted = replace(self._wanted, depths=depths)
            layers = self._tracer.trace(self._clean, wanted, range(len(self._clean))).layers
            self._kept = dict(zip(depths, layers, strict=True))
        return self._kept

    def _matters(self, depth: int) -> bool:
        """Whether holding one layer at its clean value alters what noise does to the output."""
        held: list[Any] = []

        def ends(images: Tensor, visit: Callable[[Tap, Any], Any]) -> Tensor:
            with torch.no_grad(), tapping([self._taps[depth]], visit):
                wanted = Wanted(output=self._wanted.output)
                trace = self._tracer.trace(images, wanted, range(len(images)))
            return torch.cat([end.flatten() for end in trace.ends])

        clean = ends(
            self._clean, lambda _, returned: held.append(map_tensors(Tensor.clone, returned))
        )
        noisy, frozen = ends(self._noisy, lambda *_: None), ends(self._noisy, lambda *_: held[0])
        return bool((frozen - noisy).norm() > 0.05 * (noisy - clean).norm())

    def _trial(self, depth: int) -> Trial | None:
        one = range(depth, depth + 1)

        def run(images: Tensor) -> Trace:
            return Trace(
                images, images, self._run(images, replace(self._wanted, depths=one)).layers
            )

        reference = Trace(self._clean, self._clean, (self._reference(one)[depth],))
        return attempt(run, self._clean, self._noisy, reference)


def _differ(now: Tensor, before: Tensor) -> bool:
    return not torch.allclose(now, before, 1e-3, 1e-5, equal_nan=True)

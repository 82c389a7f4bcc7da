"""Carry a gradient across a step that runs outside PyTorch, as in NumPy or Pillow.

We see a tensor leave, and later a new one arrive. Where the two resemble each other, the identity
stands in for the step. Where the step turns out to treat each value by itself, we measure it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from alma.gradients.curves import Curve
from alma.gradients.sites import OutsideStep, Site
from alma.gradients.tensor_notes import TensorNotes
from alma.gradients.twins import Twins

_LEAST_CORRELATION = 0.5


@dataclass(frozen=True)
class _Export:
    site: Site
    value: Tensor


class Border:
    """The tensors that have left PyTorch during one pass, and have not come back."""

    def __init__(self, twins: Twins) -> None:
        self._twins = twins
        self._away: list[_Export] = []
        self._strangers: TensorNotes[int] = TensorNotes()
        """New tensors that were already compared with the exported ones, each with the number of
        exports at that time. One is compared again only after a further export."""
        self._departures = 0

    def leave(self, site: Site, tensor: Tensor) -> Tensor:
        """Return what the code outside PyTorch is given: `tensor` detached, or test values while
        `probes.py` measures that code."""
        twin = self._twins.get(tensor)
        value = self._twins.live(tensor) if tensor.is_floating_point() else twin
        if not isinstance(value, Tensor):
            return tensor.detach()
        probe = site.sites.leaves(site.key, tensor)
        self._away.append(_Export(site, value if probe is None else probe.to(value)))
        self._departures += 1
        return tensor.detach() if probe is None else probe

    def arrive(self, inputs: Sequence[Tensor]) -> None:
        """Give each new tensor the gradient of an exported one, if their values are correlated."""
        for tensor in inputs if self._away else ():
            known = self._twins.is_live(tensor) or self._strangers.get(tensor) == self._departures
            if not (known or isinstance(tensor, nn.Parameter) or tensor.numel() < 3):
                self._strangers.put(tensor, self._departures)
                with torch.inference_mode(False), torch.enable_grad():
                    self._join(tensor)

    def _join(self, tensor: Tensor) -> None:
        matches = [
            (_fit(source.detach(), tensor), exports, source)
            for exports in self._groups(tensor.numel())
            for source in _layouts(torch.stack([export.value for export in exports]), tensor)
        ]
        if not matches:
            return
        (correlation, slope), exports, source = max(matches, key=lambda match: match[0][0])
        if correlation < _LEAST_CORRELATION:
            return
        self._away = [away for away in self._away if all(away is not back for back in exports)]
        site, value = exports[0].site, tensor.clone().to(source.dtype)
        step = site.sites.arrives(site.key, source.detach(), value) or OutsideStep(slope)
        width = None if step.table is None else site.width(source)
        if width is None:
            soft = value + step.slope * (source - source.detach())
        else:
            soft = Curve(source, step.look_up).smoothed(width)
        exact = tensor.clone() if tensor.is_floating_point() else tensor
        twin = self._twins.blend(site.key, "opaque", exact, soft)
        if tensor.is_floating_point():
            self._twins.put(tensor, twin)

    def _groups(self, size: int) -> Iterator[list[_Export]]:
        """Yield each export of this size, and rows that left one by one and add up to it."""
        for _, alike in itertools.groupby(self._away, lambda export: export.value.shape):
            rows = list(alike)
            if rows[0].value.numel() == size:
                yield from ([row] for row in rows)
            elif rows[0].value.numel() * len(rows) == size:
                yield rows


def _layouts(source: Tensor, like: Tensor) -> Iterator[Tensor]:
    """Yield `source` in the shape of `like`: as it is, and with its axes in each other order."""
    source = source.to(like.device).squeeze()
    yield source.reshape(like.shape)
    wanted = [size for size in like.shape if size != 1]
    orders = itertools.permutations(range(source.ndim)) if source.ndim <= 5 else ()
    for order in itertools.islice(orders, 1, None):
        if [source.shape[axis] for axis in order] == wanted:
            yield source.permute(order).reshape(like.shape)


def _fit(source: Tensor, result: Tensor) -> tuple[float, float]:
    """Return the size of the correlation, and the slope of the line that fits best."""
    (own, shared), (_, other) = torch.stack([source.flatten(), result.flatten()]).cov().tolist()
    return (abs(shared) / (own * other) ** 0.5, shared / own) if own * other > 0 else (0.0, 0.0)


def measured_step(source: Tensor, result: Tensor) -> OutsideStep:
    return OutsideStep(_fit(source, result)[1])


def is_monotone(source: Tensor, result: Tensor) -> bool:
    """Whether `result` could be one rising or falling function of each value of `source`."""
    rises = result.flatten()[source.flatten().argsort()].diff()
    return bool((rises >= 0).all() or (rises <= 0).all())


def tabulated(step: OutsideStep, sources: Tensor, results: Tensor) -> OutsideStep:
    """Return the step as a table of what it did to these values."""
    sources, order = sources.sort()
    return OutsideStep(step.slope, ((sources[1:] + sources[:-1]) / 2, results[order]))

"""Detect and smooth a function that saturates, whichever operators it is written with.

`tanh(200 * z)`, `z / (z.abs() + 1e-6)` and `1 / (1 + exp(-200 * z))` are all one function of each
entry of one tensor. We record such a chain as it runs, replay it at shifted inputs, and so get both
a test for saturation and a smoothed derivative, without knowing the function.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

CurveShape = Literal["plain", "rectifying", "saturating", "inverting"]
"""Whether an entry-wise operator never levels off, does so below zero like ReLU, does so like tanh
or a clamp, or falls away from a spike like 1 / z."""

# Midpoints of eight equal shares of a logistic distribution, and that distribution's score there.
_NODES = torch.logit((torch.arange(8) + 0.5) / 8)
_SCORES = torch.tanh(_NODES / 2) / (torch.tanh(_NODES / 2) * _NODES).sum()


@dataclass(frozen=True)
class Curve:
    """A tensor known to equal `function(root)`, entry by entry."""

    root: Tensor
    function: Callable[[Tensor], Tensor] = lambda root: root
    length: int = 0
    may_saturate: bool = False
    inverts: bool = False

    def then(
        self, shape: CurveShape, func: Callable[..., Tensor], args: Any, kwargs: Any
    ) -> "Curve":
        """Extend the chain by `func`, whose `args` hold curves of this root and constants."""
        curves = [arg for arg in args if isinstance(arg, Curve)]

        def function(root: Tensor) -> Tensor:
            values = [arg.function(root) if isinstance(arg, Curve) else arg for arg in args]
            return func(*values, **kwargs)

        # Two functions of one root can flatten each other, as in z / |z| or relu(z + 1) - relu(z).
        rectifies = shape == "rectifying" and self.length > 2
        flattens = shape in ("saturating", "inverting") or len(curves) > 1 or rectifies
        length = 1 + sum(curve.length for curve in curves)
        may_saturate = flattens or any(curve.may_saturate for curve in curves)
        inverts = shape == "inverting" or (self.inverts and not flattens)
        return Curve(self.root, function, length, may_saturate, inverts)

    def smoothed(self, width: Tensor) -> Tensor:
        """Return the function averaged over shifts of its input, with that average's slope."""
        shape = (-1, *[1] * self.root.ndim)
        nodes, scores = (part.reshape(shape) for part in _on(self.root.device, self.root.dtype))
        values = self.function(self.root.detach() + width * nodes).nan_to_num()
        slope = (values * scores).sum(0) / width
        return values.mean(0) + slope * (self.root - self.root.detach())

    def is_saturated(self, movement: float) -> bool:
        """Whether most of the change within the attack's reach is invisible to the derivative."""
        root, reach = self.root.detach().requires_grad_(), 8 * movement
        here = self.function(root)
        low, high = self.function(root.detach() - reach), self.function(root.detach() + reach)
        secant = (high - low).abs() / (2 * reach)
        sides = torch.maximum(low.abs(), high.abs())
        if not here.requires_grad or not sides.max() <= 1.5 * here.abs().max():
            return False  # it explodes instead of levelling off
        if self.inverts and (here.abs() > 2 * sides).any():
            # A spike such as 1 / |z| is a scale factor. Only its product with something may
            # saturate.
            return False
        slope = torch.autograd.grad(here.sum(), root)[0].nan_to_num(0, 0, 0).abs()
        return bool(secant[slope < 0.1 * secant].sum() > 0.4 * secant.sum())


@cache  # since each copy to a GPU would stall it
def _on(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _NODES.to(device, dtype), _SCORES.to(device, dtype)

"""How far an attack moves one tensor, in units of how far natural changes move it."""

import itertools
import math

import torch
from torch import Tensor

_EVEN_SHARE = 0.1


class Distortion:
    """Follows one tensor through the clean pass, the natural passes, and the attacked pass.

    For each value, a is the attack's mean squared change, and n that of natural changes. The size
    is √(Σ w·a / Σ w·n). The weight w is the output's squared gradient, plus a little of
    1 / (a + n) for where no gradient arrives. Scaling a value by c divides both by c², so the
    size stays.
    """

    def __init__(self, clean: Tensor, batch_axis: int, count: int, most: int | None = None) -> None:
        """Follow at most `most` values of each of the `count` inputs."""
        self._axis, self._shape, self._count = batch_axis, clean.shape, count
        each = clean.numel() // count
        # A step that shared a factor with a side would see only some columns or channels.
        steps = itertools.count(math.ceil(each / (most or each)))
        self.step = next(step for step in steps if math.gcd(step, each) == 1)
        self._clean = self._rows(clean).clone()
        self._rounding = 8 * torch.finfo(clean.dtype).eps
        self._natural = self._draws = self._slopes = self._clean.new_zeros(())
        self._moved = self._varies = self._clean.new_zeros(())
        """w·a and w·n."""
        self._broken = False

    def add_natural(self, tensor: Tensor) -> None:
        # A router, for one, sends each expert a different number of values in every pass.
        if tensor.shape == self._shape:
            squares = (self._rows(tensor) - self._clean).square()
            self._natural = self._natural + squares.nan_to_num(0, 0).sum(0)
            self._draws = self._draws + squares.isfinite().sum(0, dtype=squares.dtype)

    def varies(self) -> bool:
        return bool(self._natural.any())

    def set_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.shape == self._shape:
            self._slopes = self._rows(gradient).square().mean(0)

    def set_attacked(self, tensor: Tensor) -> None:
        """Call this last."""
        if tensor.shape != self._shape:
            return
        rows = self._rows(tensor)
        self._broken = bool((self._clean.isfinite() & ~rows.isfinite()).any())
        moved, varies = (rows - self._clean).square().mean(0), self._natural / self._draws
        total = moved + varies
        # Leave out the values that change by no more than rounding, and infinite ones, as in a
        # mask.
        alive = total > (self._rounding * self._clean.abs().mean(0)).square()
        felt = torch.where(alive, self._slopes * total, 0).nan_to_num(0, 0)
        weight = (felt / felt.mean()).nan_to_num(0, 0) + _EVEN_SHARE
        self._moved, self._varies = (
            torch.where(alive, weight * (part / total), 0) for part in (moved, varies)
        )

    def size(self) -> float | None:
        """Return None where nothing could be measured."""
        size = math.inf if self._broken else float((self._moved.sum() / self._varies.sum()).sqrt())
        return None if math.isnan(size) else size

    def reduce(self, attacked: Tensor, size: float) -> None:
        """Bring `attacked` down to `size` in place, by capping the values that moved the most.

        This needs every value to have been followed.
        """
        if attacked.shape != self._shape:
            return
        rows = self._clean
        if not self._broken:
            kept, now = (self._cap(size) * self._varies / self._moved).sqrt(), self._rows(attacked)
            rows = torch.where(kept < 1, rows.lerp(now, kept), now)
        with torch.inference_mode():  # which may write to any tensor
            target = attacked.movedim(self._axis, 0)
            # An expanded tensor holds each value once, and may be written only once.
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            target[once] = rows.reshape(target.shape)[once].to(target.dtype)

    def _cap(self, size: float) -> float:
        """Return the c at which Σ w·min(a, c·n) = size² · Σ w·n."""
        moved, varies = (part[self._varies > 0] for part in (self._moved, self._varies))
        order = (moved / varies).argsort()
        moved, varies = moved[order], varies[order]
        # The sum is the least of these lines in c: the first k values whole, and the rest capped.
        whole, capped = moved.cumsum(0) - moved, varies.flip(0).cumsum(0).flip(0)
        return float(((size**2 * varies.sum() - whole) / capped).max()) if len(order) else 0

    def _rows(self, tensor: Tensor) -> Tensor:
        rows = tensor.movedim(self._axis, 0).reshape(self._count, -1)[:, :: self.step]
        return rows.to(torch.promote_types(tensor.dtype, torch.float32))

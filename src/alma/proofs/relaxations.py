"""The non-linear steps, and how far each strays from a straight line."""

from dataclasses import dataclass

import torch
from torch import Tensor


class Activation:
    """A continuous function of each value by itself."""

    def __call__(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        """Return every point at which curve(z) − slope·z may have a local extreme."""
        raise NotImplementedError

    def band(self, slope: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and greatest curve(z) − slope·z for z from `low` to `high`.

        It is exact for any slope, so a badly chosen slope loosens a bound and never falsifies it.
        """
        inside = (turn.clamp(low, high) for turn in self.turns(slope.detach()))
        points = torch.stack([low, high, *inside])
        gaps = self(points) - slope * points
        return gaps.amin(0), gaps.amax(0)

    def chord(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the slope between the ends, which gives about the narrowest band."""
        return (self(high) - self(low)) / (high - low).clamp(min=1e-300)


@dataclass(frozen=True)
class Clamp(Activation):
    """Passes values from `low` to `high`. It is flat above, and has the slope `leak` below."""

    low: Tensor
    high: Tensor
    leak: Tensor

    def __call__(self, z: Tensor) -> Tensor:
        return z.clamp(self.low, self.high) + self.leak * (z - self.low).clamp(max=0)

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        return self.low, self.high


@dataclass(frozen=True)
class Tanh(Activation):
    """height·tanh(scale·z) + shift. With all three at ½, that is the sigmoid."""

    height: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    def __call__(self, z: Tensor) -> Tensor:
        return self.height * torch.tanh(self.scale * z) + self.shift

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        # Solves height·scale/cosh²(scale·z) = slope. A form with atanh would lose the small slopes.
        share = (slope / (self.height * self.scale)).clamp(1e-300, 1)
        turn = ((1 + (1 - share).sqrt()) * share.rsqrt()).log() / self.scale
        return turn, -turn


class Square(Activation):
    def __call__(self, z: Tensor) -> Tensor:
        return z.square()

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        return (slope / 2,)

"""The non-linear steps, and how far each strays from a straight line."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


class Activation:
    """A continuous function of each value by itself."""

    slack = 0.0
    """How far `band` may miss an extreme, where `turns` are found only roughly."""
    rounding, relative = 0.0, 4.0
    """The most by which PyTorch's kernel may miss, in units of 2⁻²⁴: plainly, and of its value."""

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
        return gaps.amin(0) - self.slack, gaps.amax(0) + self.slack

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
    rounding = 8.0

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


class Erf(Activation):
    rounding = 32.0

    def __call__(self, z: Tensor) -> Tensor:
        return z.erf()

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        turn = (-(slope * math.sqrt(math.pi) / 2).clamp(1e-300, 1).log()).sqrt()
        return turn, -turn


class Elu(Activation):
    """scale·z above 0, and depth·(exp(rate·z) − 1) below. SELU and CELU are such too."""

    def __init__(self, depth: float, scale: float, rate: float) -> None:
        self.depth, self.scale, self.rate = depth, scale, rate
        self.rounding = 32 * abs(depth)

    def __call__(self, z: Tensor) -> Tensor:
        return self.scale * z.clamp(min=0) + self.depth * (self.rate * z.clamp(max=0)).expm1()

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        share = (slope / (self.depth * self.rate or 1)).clamp(min=1e-300)
        return torch.zeros_like(slope), share.log() / self.rate


class Softplus(Activation):
    def __init__(self, beta: float, threshold: float) -> None:
        self.beta = beta
        # Past its threshold, PyTorch returns z itself.
        self.rounding = (32 + 2**24 * math.exp(-threshold)) / abs(beta)

    def __call__(self, z: Tensor) -> Tensor:
        return torch.logaddexp(self.beta * z, torch.zeros_like(z)) / self.beta

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        return (slope.clamp(1e-300, 1 - 1e-16).logit() / self.beta,)


class Gated(Activation):
    """z·gate(z), such as GELU or SiLU. Its slope falls, then rises, and then falls again.

    So it takes any one slope at most once in each stretch, and a table says about where.
    """

    rounding, relative = 64.0, 8.0
    slack = 1e-7
    """A turn lies between two points of the table, 40 / 2¹⁶ apart, and the curvature is below 1."""

    def gate(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def __call__(self, z: Tensor) -> Tensor:
        return z * self.gate(z)

    def turns(self, slope: Tensor) -> tuple[Tensor, ...]:
        found = []
        for points, slopes in self._stretches():
            after = torch.searchsorted(slopes, slope.contiguous()).clamp(1, len(points) - 1)
            found += [points[after - 1], points[after]]
        return tuple(found)

    @classmethod
    @cache
    def _stretches(cls) -> list[tuple[Tensor, Tensor]]:
        """Return the points of each, in the order of their slopes. Past ±40, it is straight."""
        with torch.inference_mode(False), torch.enable_grad():
            grid = torch.linspace(-40, 40, 2**17 + 1, dtype=torch.float64, device="cpu")
            (slopes,) = torch.autograd.grad(cls()(grid.requires_grad_()).sum(), grid)
        least, most, places = int(slopes.argmin()), int(slopes.argmax()), torch.arange(len(grid))
        parts = places[: least + 1].flip(0), places[least : most + 1], places[most:].flip(0)
        return [(grid.detach()[part], slopes[part].cummax(0).values) for part in parts]


class Gelu(Gated):
    def gate(self, z: Tensor) -> Tensor:
        return torch.special.ndtr(z)


class TanhGelu(Gated):
    def gate(self, z: Tensor) -> Tensor:
        return (math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)).sigmoid()


class Silu(Gated):
    def gate(self, z: Tensor) -> Tensor:
        return z.sigmoid()

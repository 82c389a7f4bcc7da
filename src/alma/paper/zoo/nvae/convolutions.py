"""The weight-normalised convolution, and other pieces that NVAE's cells share."""

from collections import OrderedDict

import torch
from torch import Tensor, nn


class NormalisedConv(nn.Conv2d):
    """A convolution whose kernels have a learnt length, kept apart from their direction."""

    mask: Tensor | None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        bias: bool = True,
        mask: Tensor | None = None,
    ) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2, groups=groups, bias=bias)
        self.register_buffer("mask", mask, persistent=False)
        self.log_weight_norm = nn.Parameter(_lengths(self.weight.detach()).log())

    def kernel(self) -> Tensor:
        """Return the kernel that is really applied."""
        direction = self.weight if self.mask is None else self.weight * self.mask
        return direction * (self.log_weight_norm.exp() / (_lengths(direction) + 1e-5))

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.kernel(), self.bias)


def _lengths(kernels: Tensor) -> Tensor:
    return torch.linalg.vector_norm(kernels, dim=(1, 2, 3), keepdim=True)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate computed from the means of all channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(width // 16, 4)
        self.se = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, signal: Tensor) -> Tensor:
        return signal * self.se(signal.mean((2, 3)))[:, :, None, None]


def batch_norm(width: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(width, momentum=0.05)


def named(**steps: nn.Module) -> nn.Sequential:
    """Chain modules under the names that checkpoints give them."""
    return nn.Sequential(OrderedDict(steps))

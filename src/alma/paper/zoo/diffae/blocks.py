"""The residual and attention blocks of DiffAE's two networks."""

import math
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from alma.paper.zoo.diffae.diffae_config import DiffAEConfig

Resampling = Literal["same", "down", "up"]


class Condition(NamedTuple):
    time: Tensor
    code: Tensor


def group_norm(width: int, config: DiffAEConfig) -> nn.GroupNorm:
    return nn.GroupNorm(min(config.norm_groups, width), width)


def zeroed(layer: nn.Module) -> nn.Module:
    """Start a layer at zero, so that the branch which it ends begins by changing nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class _Residual(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, config: DiffAEConfig, resampling: Resampling = "same"
    ) -> None:
        super().__init__()
        self.resampling = resampling
        self.in_layers = nn.Sequential(
            group_norm(inputs, config), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.skip_connection = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def skip_and_branch(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        norm, silu, convolution = self.in_layers
        branch = convolution(self._resample(silu(norm(signal))))
        return self.skip_connection(self._resample(signal)), branch

    def _resample(self, signal: Tensor) -> Tensor:
        if self.resampling == "down":
            return functional.avg_pool2d(signal, 2)
        if self.resampling == "up":
            return functional.interpolate(signal, scale_factor=2, mode="nearest")
        return signal


class EncoderBlock(_Residual):
    def forward(self, signal: Tensor) -> Tensor:
        skip, branch = self.skip_and_branch(signal)
        return skip + branch


class UNetBlock(_Residual):
    """A block whose channels are scaled and shifted by the time, and scaled by the code."""

    def __init__(
        self, inputs: int, outputs: int, config: DiffAEConfig, resampling: Resampling = "same"
    ) -> None:
        super().__init__(inputs, outputs, config, resampling)
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(config.latent, 2 * outputs))
        self.cond_emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(config.latent, outputs))
        self.out_layers = nn.Sequential(
            group_norm(outputs, config),
            nn.SiLU(),
            nn.Dropout(config.dropout),
            zeroed(nn.Conv2d(outputs, outputs, 3, padding=1)),
        )

    def forward(self, signal: Tensor, condition: Condition) -> Tensor:
        skip, branch = self.skip_and_branch(signal)
        scale, shift = self.emb_layers(condition.time)[:, :, None, None].chunk(2, dim=1)
        gain = 1 + self.cond_emb_layers(condition.code)[:, :, None, None]
        norm, silu, dropout, convolution = self.out_layers
        # The per-channel factors are combined first, to pass over the large map only once.
        branch = (shift * gain).addcmul(norm(branch), (1 + scale) * gain)
        return skip + convolution(dropout(silu(branch)))


class Attention(nn.Module):
    """Self-attention over positions, with one head."""

    def __init__(self, width: int, config: DiffAEConfig) -> None:
        super().__init__()
        self.norm = group_norm(width, config)
        self.qkv = nn.Conv1d(width, 3 * width, 1)
        self.proj_out = zeroed(nn.Conv1d(width, width, 1))

    def forward(self, signal: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(signal.flatten(2))).chunk(3, dim=1)
        # Written out because the fused kernels lack the derivatives that Jacobian products need.
        attention = (query.mT @ key / math.sqrt(query.shape[1])).softmax(2)
        return signal + self.proj_out(value @ attention.mT).reshape(signal.shape)


class Stage(nn.ModuleList):
    """Members run in turn, and those that can take the condition get it."""

    def forward(self, signal: Tensor, condition: Condition | None = None) -> Tensor:
        for member in self:
            signal = member(signal, condition) if isinstance(member, UNetBlock) else member(signal)
        return signal

"""NVAE's residual cells, and the two places where its towers meet a latent group."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from alma.paper.zoo.nvae.convolutions import NormalisedConv, SqueezeExcite, batch_norm, named


class ResidualCell(nn.Module):
    """skip(h) + 0.1·SE(branch(h))."""

    def __init__(self, skip: nn.Module, branch: nn.Module, width: int, gated: bool) -> None:
        super().__init__()
        self.skip = skip
        self._ops = branch
        self.se = SqueezeExcite(width) if gated else nn.Identity()

    def forward(self, signal: Tensor) -> Tensor:
        return torch.add(self.skip(signal), self.se(self._ops(signal)), alpha=0.1)


def encoder_cell(width: int, gated: bool, *, down: bool = False) -> ResidualCell:
    """Return a cell that keeps its shape, or else halves the sides and doubles the width."""
    factor = 2 if down else 1
    outputs = width * factor
    branch = nn.Sequential(_stage(width, outputs, factor), _stage(outputs, outputs, 1))
    return ResidualCell(
        PhaseSplit(width, outputs) if down else nn.Identity(), branch, outputs, gated
    )


def _stage(inputs: int, outputs: int, stride: int) -> nn.Module:
    convolution = NormalisedConv(inputs, outputs, 3, stride=stride)
    return named(bn_act=batch_norm(inputs), silu=nn.SiLU(), conv_0=convolution)


class PhaseSplit(nn.Module):
    """Halves the sides by giving each pixel of a 2×2 patch its own share of the channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        quarter = outputs // 4
        self.conv_1 = NormalisedConv(inputs, quarter, 1)
        self.conv_2 = NormalisedConv(inputs, quarter, 1)
        self.conv_3 = NormalisedConv(inputs, quarter, 1)
        self.conv_4 = NormalisedConv(inputs, outputs - 3 * quarter, 1)

    def forward(self, signal: Tensor) -> Tensor:
        signal = functional.silu(signal)
        phases = [
            self.conv_1(signal[:, :, 0::2, 0::2]),
            self.conv_2(signal[:, :, 1::2, 1::2]),
            self.conv_3(signal[:, :, 0::2, 1::2]),
            self.conv_4(signal[:, :, 1::2, 0::2]),
        ]
        return torch.cat(phases, 1)


def decoder_cell(width: int, expansion: int, gated: bool, *, up: bool = False) -> ResidualCell:
    """Return a cell that keeps its shape, or else doubles the sides and halves the width."""
    outputs, hidden = (width // 2 if up else width), width * expansion
    depthwise = nn.Conv2d(hidden, hidden, 5, padding=2, groups=hidden, bias=False)
    stages = nn.Sequential(
        *([nn.Upsample(scale_factor=2, mode="nearest")] if up else []),
        named(bn=batch_norm(width)),
        _activated(nn.Conv2d(width, hidden, 1, bias=False)),
        _activated(depthwise),
        nn.Conv2d(hidden, outputs, 1, bias=False),
        named(bn=batch_norm(outputs)),
    )
    skip = _upsampling_skip(width, outputs) if up else nn.Identity()
    return ResidualCell(skip, nn.Sequential(named(conv=stages)), outputs, gated)


def _activated(convolution: nn.Conv2d) -> nn.Module:
    return named(conv=nn.Sequential(convolution, batch_norm(convolution.out_channels), nn.SiLU()))


def _upsampling_skip(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
        NormalisedConv(inputs, outputs, 1, bias=False),
    )


class LatentTap(nn.Module):
    """Joins what the encoder saw at one depth with the decoder's signal for the same group."""

    def __init__(self, encoder_width: int, decoder_width: int) -> None:
        super().__init__()
        self.conv = NormalisedConv(decoder_width, encoder_width, 1)

    def forward(self, remembered: Tensor, signal: Tensor) -> Tensor:
        return remembered + self.conv(signal)


class Merge(nn.Module):
    """Mixes a group's latent into the decoder's signal."""

    def __init__(self, width: int, latent: int) -> None:
        super().__init__()
        self.conv = NormalisedConv(width + latent, width, 1)

    def forward(self, signal: Tensor, latent: Tensor) -> Tensor:
        return self.conv(torch.cat([signal, latent], 1))

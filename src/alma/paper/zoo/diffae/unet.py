"""The layout of the semantic encoder and of the UNet, which share one kind of downward path."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from alma.paper.zoo.diffae.blocks import Attention, EncoderBlock, Stage, UNetBlock, group_norm
from alma.paper.zoo.diffae.diffae_config import DiffAEConfig


class DownwardPath(NamedTuple):
    stages: nn.ModuleList
    widths: list[int]
    """The output width of each stage."""
    middle: Stage


def downward_path(config: DiffAEConfig, block: type[EncoderBlock | UNetBlock]) -> DownwardPath:
    multipliers, attention, repeats = (
        (config.unet_multipliers, config.unet_attention, config.unet_blocks)
        if block is UNetBlock
        else (config.encoder_multipliers, config.encoder_attention, config.encoder_blocks)
    )
    width = config.width * multipliers[0]
    stages = nn.ModuleList([Stage([nn.Conv2d(config.input_shape[0], width, 3, padding=1)])])
    widths = [width]
    for level, multiplier in enumerate(multipliers):
        if level > 0:
            stages.append(Stage([block(width, width, config, "down")]))
            widths.append(width)
        width = config.width * multiplier
        for _ in range(repeats):
            stage = Stage([block(widths[-1], width, config)])
            if level in attention:
                stage.append(Attention(width, config))
            stages.append(stage)
            widths.append(width)
    middle = [block(width, width, config), Attention(width, config), block(width, width, config)]
    return DownwardPath(stages, widths, Stage(middle))


def upward_path(config: DiffAEConfig, skip_widths: list[int]) -> nn.ModuleList:
    """Return one stage for each stage of the downward path, whose output it also reads."""
    stages, width, skips = nn.ModuleList(), skip_widths[-1], reversed(skip_widths)
    for level, multiplier in reversed(list(enumerate(config.unet_multipliers))):
        for repeat in range(config.unet_blocks + 1):
            inputs, width = width + next(skips), config.width * multiplier
            stage = Stage([UNetBlock(inputs, width, config)])
            if level in config.unet_attention:
                stage.append(Attention(width, config))
            if level > 0 and repeat == config.unet_blocks:
                stage.append(UNetBlock(width, width, config, "up"))
            stages.append(stage)
    return stages


class SemanticEncoder(nn.Module):
    """From an image in [−1, 1] to its code."""

    def __init__(self, config: DiffAEConfig) -> None:
        super().__init__()
        self.input_blocks, widths, self.middle_block = downward_path(config, EncoderBlock)
        self.out = nn.Sequential(
            group_norm(widths[-1], config),
            nn.SiLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(widths[-1], config.latent, 1),
            nn.Flatten(),
        )

    def forward(self, signal: Tensor) -> Tensor:
        for stage in self.input_blocks:
            signal = stage(signal)
        return self.out(self.middle_block(signal))


class TimeEmbedding(nn.Module):
    def __init__(self, config: DiffAEConfig) -> None:
        super().__init__()
        self.frequencies = config.width // 2
        self.time_embed = nn.Sequential(
            nn.Linear(config.width, config.latent),
            nn.SiLU(),
            nn.Linear(config.latent, config.latent),
        )

    def forward(self, times: Tensor, dtype: torch.dtype) -> Tensor:
        order = torch.arange(self.frequencies, device=times.device)
        angles = times[:, None] * (-math.log(10_000) * order / self.frequencies).exp()
        return self.time_embed(torch.cat([angles.cos(), angles.sin()], 1).to(dtype))

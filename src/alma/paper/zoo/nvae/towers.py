"""The order of NVAE's cells on the way up to the coarsest group and back down to the image."""

from torch import nn

from alma.paper.zoo.nvae.nvae_config import NVAEConfig
from alma.paper.zoo.nvae.residual_cells import LatentTap, Merge, decoder_cell, encoder_cell


def preprocess(config: NVAEConfig) -> nn.Sequential:
    cells, gated = nn.Sequential(), config.squeeze_excite
    for block in range(config.outer_blocks):
        width = config.encoder_width * 2**block
        cells.extend(encoder_cell(width, gated) for _ in range(config.preprocess_cells - 1))
        cells.append(encoder_cell(width, gated, down=True))
    return cells


def encoder_tower(config: NVAEConfig) -> nn.ModuleList:
    cells, gated = nn.ModuleList(), config.squeeze_excite
    for scale, groups in enumerate(config.groups):
        width = config.encoder_width * config.growth(scale)
        if scale > 0:
            cells.append(encoder_cell(width // 2, gated, down=True))
        for _ in range(groups):
            cells.extend(encoder_cell(width, gated) for _ in range(config.encoder_cells))
            cells.append(LatentTap(width, config.decoder_width * config.growth(scale)))
    # The coarsest group needs no `LatentTap`, since the decoder has no signal yet to join with.
    del cells[-1]
    return cells


def decoder_tower(config: NVAEConfig) -> nn.ModuleList:
    cells, gated, scales = nn.ModuleList(), config.squeeze_excite, config.group_scales
    for group, scale in enumerate(scales):
        width = config.decoder_width * config.growth(scale)
        if group > 0:
            if scale != scales[group - 1]:
                cells.append(decoder_cell(2 * width, config.tower_expansion, gated, up=True))
            for _ in range(config.decoder_cells):
                cells.append(decoder_cell(width, config.tower_expansion, gated))
        cells.append(Merge(width, config.latent))
    return cells


def postprocess(config: NVAEConfig) -> nn.Sequential:
    cells, gated = nn.Sequential(), config.squeeze_excite
    for block in reversed(range(config.outer_blocks)):
        width = config.decoder_width * 2**block
        cells.append(decoder_cell(2 * width, config.postprocess_expansion, gated, up=True))
        for _ in range(config.postprocess_cells - 1):
            cells.append(decoder_cell(width, config.postprocess_expansion, gated))
    return cells

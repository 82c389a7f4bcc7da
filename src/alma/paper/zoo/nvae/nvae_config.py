"""The settings of an NVAE. The defaults are those of the published CelebA-64 model."""

from dataclasses import dataclass

from alma.paper.zoo.base import Shape, require_paper_shape, require_sides_divisible


@dataclass(frozen=True)
class NVAEConfig:
    input_shape: Shape
    groups: tuple[int, ...] = (20, 10, 5)
    """The number of latent groups at each scale, from fine to coarse."""
    latent: int = 20
    """The channels of one group."""
    flows: int = 1
    encoder_width: int = 64
    decoder_width: int = 64
    encoder_cells: int = 2
    decoder_cells: int = 2
    outer_blocks: int = 1
    """How often the sides are halved before the finest group, and doubled after it."""
    preprocess_cells: int = 2
    postprocess_cells: int = 2
    tower_expansion: int = 6
    """How many times wider a decoder cell is inside."""
    postprocess_expansion: int = 3
    squeeze_excite: bool = True
    residual_posterior: bool = True
    mixtures: int = 10
    bits: int = 8
    beta: float = 1.0
    """The weight of the KL term once it has warmed up."""

    def growth(self, scale: int) -> int:
        """Return the factor by which a scale has more channels, and shorter sides."""
        return 2 ** (self.outer_blocks + scale)

    @property
    def group_scales(self) -> list[int]:
        """The scale of each group in the decoder's order, which is from coarse to fine."""
        return [scale for scale, count in enumerate(self.groups) for _ in range(count)][::-1]


def paper_config(shape: Shape) -> NVAEConfig:
    require_paper_shape("NVAE", shape, (3, 64, 64))
    return NVAEConfig(shape)


def small_config(shape: Shape) -> NVAEConfig:
    require_sides_divisible("NVAE", shape, 4)
    return NVAEConfig(
        shape,
        groups=(1, 2),
        latent=4,
        flows=0,
        encoder_width=8,
        decoder_width=8,
        encoder_cells=1,
        decoder_cells=1,
        preprocess_cells=1,
        postprocess_cells=1,
        tower_expansion=2,
        postprocess_expansion=1,
        mixtures=2,
        # A Bernoulli likelihood rewards exact grey levels so little that β = 1 gives a blur.
        beta=0.1 if shape[0] == 1 else 1.0,
    )

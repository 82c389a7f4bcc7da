"""The settings of a DiffAE. The defaults are those of the published FFHQ-256 model."""

from dataclasses import dataclass

from alma.paper.zoo.base import Shape, require_paper_shape, require_sides_divisible


@dataclass(frozen=True)
class DiffAEConfig:
    input_shape: Shape
    latent: int = 512
    """The size of the semantic code, and of the time embedding."""
    width: int = 128
    unet_multipliers: tuple[int, ...] = (1, 1, 2, 2, 4, 4)
    encoder_multipliers: tuple[int, ...] = (1, 1, 2, 2, 4, 4, 4)
    unet_attention: tuple[int, ...] = (4,)
    """The levels that have attention; level ℓ has its sides halved ℓ times."""
    encoder_attention: tuple[int, ...] = (4,)
    unet_blocks: int = 2
    encoder_blocks: int = 2
    norm_groups: int = 32
    dropout: float = 0.1
    predicts_velocity: bool = False
    """Whether the UNet's output is √ᾱ·noise − √(1 − ᾱ)·image, and not the noise itself."""
    inversion_steps: int = 250
    render_steps: int = 20


def paper_config(shape: Shape) -> DiffAEConfig:
    require_paper_shape("DiffAE", shape, (3, 256, 256))
    return DiffAEConfig(shape)


def small_config(shape: Shape) -> DiffAEConfig:
    require_sides_divisible("DiffAE", shape, 4)
    return DiffAEConfig(
        shape,
        latent=64,
        width=8,
        unet_multipliers=(1, 2, 4),
        # Four levels halve the sides three times, which the smallest images cannot afford.
        encoder_multipliers=(1, 2, 4, 8) if min(shape[1:]) >= 8 else (1, 2, 4),
        unet_attention=(),
        encoder_attention=(),
        unet_blocks=1,
        encoder_blocks=1,
        norm_groups=2,
        dropout=0.0,
        # At high noise a briefly trained noise predictor says next to nothing about the image.
        predicts_velocity=True,
        inversion_steps=10,
        render_steps=10,
    )

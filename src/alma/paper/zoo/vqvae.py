"""A small VQ-VAE: a grid of vectors, each replaced by the nearest entry of a codebook."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from alma.errors import AlmaError
from alma.paper.zoo.base import Shape, ZooModel, require_sides_divisible

TYPICAL_VARIANCE = 0.06
"""The variance of pixel values in photographs: the unit of the reconstruction error."""


@dataclass(frozen=True)
class VQVAEConfig:
    input_shape: Shape
    latent: int = 8
    """The length of one code vector."""
    beta: float = 0.25
    """The weight of the commitment loss."""
    codes: int = 256
    width: int = 32


def small_config(shape: Shape) -> VQVAEConfig:
    require_sides_divisible("VQ-VAE", shape, 4)
    return VQVAEConfig(shape)


def paper_config(shape: Shape) -> VQVAEConfig:
    raise AlmaError("The paper has no VQ-VAE. Use the small architecture.")


class UnitLength(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=1)


class Codebook(nn.Module):
    """Codes on the unit sphere, where few of them fall out of use."""

    def __init__(self, codes: int, length: int) -> None:
        super().__init__()
        self.codes = nn.Parameter(functional.normalize(torch.randn(codes, length), dim=1))

    def nearest(self, vectors: Tensor) -> Tensor:
        codes = functional.normalize(self.codes, dim=1)
        chosen = (vectors.detach().movedim(1, -1) @ codes.detach().T).argmax(-1)
        return functional.embedding(chosen, codes).movedim(-1, 1)

    def forward(self, vectors: Tensor) -> Tensor:
        return straight_through(self.nearest(vectors), vectors)


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `source`."""
    return value.detach() + (source - source.detach())


class VQVAE(ZooModel):
    family = "vq-vae"
    config: VQVAEConfig

    def __init__(self, config: VQVAEConfig) -> None:
        super().__init__()
        self.config = config
        channels, width = config.input_shape[0], config.width
        self.encoder = nn.Sequential(
            nn.Conv2d(channels, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, config.latent, 3, padding=1),
            UnitLength(),
        )
        self.codebook = Codebook(config.codes, config.latent)
        self.decoder = nn.Sequential(
            nn.Conv2d(config.latent, width, 3, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(width, width, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(width, channels, 4, stride=2, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, images: Tensor) -> Tensor:
        self.check_images(images)
        return self.decoder(self.codebook(self.encoder(images)))

    def latent_names(self) -> list[str]:
        # Before quantisation, where even a small change of the input shows.
        return ["encoder"]

    def training_loss(self, images: Tensor, done: float) -> Tensor:
        vectors = self.encoder(images)
        codes = self.codebook.nearest(vectors)
        error = functional.mse_loss(self.decoder(straight_through(codes, vectors)), images)
        codebook_loss = functional.mse_loss(codes, vectors.detach())
        commitment = functional.mse_loss(vectors, codes.detach())
        return error / TYPICAL_VARIANCE + codebook_loss + self.config.beta * commitment

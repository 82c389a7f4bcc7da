"""β-VAE and TC-VAE: one network in two sizes, and two penalties on its latent."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from alma.paper.zoo.base import Shape, ZooModel, require_paper_shape, require_sides_divisible
from alma.paper.zoo.gaussians import Gaussian, standard_normal_like, total_correlation

LOSSES = ("standard", "authors")
PAPER_SHAPE = (3, 64, 64)
PIXEL_VARIANCE = 0.005
"""The variance of the small architecture's Gaussian likelihood, which gives β its scale."""
AUTHORS_CORRELATION_WEIGHT = 10
"""The ALMA authors' TC-VAE has this in place of β, whatever β it is given."""


@dataclass(frozen=True)
class VAEConfig:
    input_shape: Shape
    architecture: str
    latent: int
    beta: float = 5.0
    loss: str = "standard"


def small_config(shape: Shape) -> VAEConfig:
    require_sides_divisible("VAE", shape, 4)
    return VAEConfig(shape, "small", latent=64)


def paper_config(shape: Shape) -> VAEConfig:
    require_paper_shape("VAE", shape, PAPER_SHAPE)
    return VAEConfig(shape, "paper", latent=256)


class BetaVAE(ZooModel):
    """A VAE whose KL term is weighted by β. Its submodules have the ALMA authors' names."""

    family = "beta-vae"
    options = ("sample",)
    config: VAEConfig

    def __init__(self, config: VAEConfig) -> None:
        super().__init__()
        self.config = config
        self.sample = False
        halves = _paper_halves() if config.architecture == "paper" else _small_halves(config)
        self.encoder = halves.encoder
        self.fc1 = nn.Linear(halves.features, config.latent)
        self.fc2 = nn.Linear(halves.features, config.latent)
        self.fc3 = nn.Linear(config.latent, halves.features)
        self.decoder = halves.decoder

    def forward(self, images: Tensor) -> Tensor:
        self.check_images(images)
        if self.sample:
            return self.decode(self.posterior(images).draw())
        return self.decode(self.fc1(self.encoder(images)))

    def posterior(self, images: Tensor) -> Gaussian:
        features = self.encoder(images)
        return Gaussian(self.fc1(features), (self.fc2(features) / 2).exp())

    def decode(self, codes: Tensor) -> Tensor:
        return self.decoder(self.fc3(codes))

    def latent_names(self) -> list[str]:
        return ["fc1"]

    def training_loss(self, images: Tensor, done: float) -> Tensor:
        posterior = self.posterior(images)
        codes = posterior.draw()
        output = self.decode(codes)
        if self.config.loss == "authors":
            return self.authors_loss(images, output, posterior, codes) / len(images)
        error = (output - images).square().sum() / len(images)
        # The authors set the error summed over the batch against the *mean* KL element.
        paper = self.config.architecture == "paper"
        scale = 1 / codes.numel() if paper else 2 * PIXEL_VARIANCE
        return error + scale * self.penalty(posterior, codes)

    def penalty(self, posterior: Gaussian, codes: Tensor) -> Tensor:
        """Return the latent's cost in nats per image."""
        return self.config.beta * _kl_per_image(posterior)

    def authors_loss(
        self, images: Tensor, output: Tensor, posterior: Gaussian, codes: Tensor
    ) -> Tensor:
        """Return the loss of a whole batch as the ALMA authors' code has it.

        The error is a sum and the KL term a mean, so β is in effect divided by the batch's size
        and by the latent's: 5 becomes 0.0003 at their 64 and 256.
        """
        return (output - images).square().sum() + self.config.beta * _mean_kl(posterior)


class TCVAE(BetaVAE):
    """A VAE in which β weights only the total correlation, one of the KL term's three parts."""

    family = "tc-vae"

    def penalty(self, posterior: Gaussian, codes: Tensor) -> Tensor:
        correlation = total_correlation(posterior, codes, self.training_set_size)
        return _kl_per_image(posterior) + (self.config.beta - 1) * correlation

    def authors_loss(
        self, images: Tensor, output: Tensor, posterior: Gaussian, codes: Tensor
    ) -> Tensor:
        """Summed cross-entropy, mutual information, total correlation and the mean KL element.

        The two in the middle are estimated within the batch. The authors average each posterior's
        density over the codes there, where Chen et al. average each code's over the posteriors.
        """
        densities = posterior.log_density(codes[:, None])  # code × image × dimension
        joint = densities.sum(2).logsumexp(0) - math.log(len(codes))
        marginals = densities.logsumexp(0) - math.log(len(codes))
        information = (posterior.log_density(codes).sum(1) - joint).mean()
        correlation = (joint - marginals.sum(1)).mean()
        error = nn.functional.binary_cross_entropy(output, images, reduction="sum")
        return error + information + AUTHORS_CORRELATION_WEIGHT * correlation + _mean_kl(posterior)


def _mean_kl(posterior: Gaussian) -> Tensor:
    return _kl_per_image(posterior) / posterior.mean.shape[1]


def _kl_per_image(posterior: Gaussian) -> Tensor:
    return posterior.kl_to(standard_normal_like(posterior.mean)).sum(1).mean()


class _Halves(NamedTuple):
    encoder: nn.Sequential
    features: int
    decoder: nn.Sequential


def _paper_halves() -> _Halves:
    down = [
        nn.Conv2d(3, 64, 4, stride=2),
        *(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)),
        nn.Conv2d(64, 128, 4, stride=2),
        nn.Conv2d(128, 256, 4, stride=2),
        nn.Conv2d(256, 256, 4, stride=2),
    ]
    up = [
        nn.ConvTranspose2d(1024, 256, 5, stride=2),
        nn.ConvTranspose2d(256, 128, 5, stride=2),
        nn.ConvTranspose2d(128, 64, 6, stride=2),
        *(nn.ConvTranspose2d(64, 64, 3, padding=1) for _ in range(3)),
        nn.ConvTranspose2d(64, 3, 6, stride=2),
    ]
    return _halves(down, (1024, 1, 1), up)


def _small_halves(config: VAEConfig) -> _Halves:
    """Halve the sides twice, and then for as long as they stay whole and at least 4."""
    channels, height, width = config.input_shape
    widths = [channels, 32, 48]
    height, width = height // 4, width // 4
    while height % 2 == width % 2 == 0 and min(height, width) >= 8:
        widths.append(48)
        height, width = height // 2, width // 2
    down = [nn.Conv2d(a, b, 4, stride=2, padding=1) for a, b in pairwise(widths)]
    up = [nn.ConvTranspose2d(a, b, 4, stride=2, padding=1) for a, b in pairwise(widths[::-1])]
    return _halves(down, (widths[-1], height, width), up)


def _halves(down: list[nn.Conv2d], middle: Shape, up: list[nn.ConvTranspose2d]) -> _Halves:
    encoder, decoder = nn.Sequential(), nn.Sequential(nn.Unflatten(1, middle))
    for convolution in down:
        encoder.extend([convolution, nn.ReLU()])
    for transposed in up:
        decoder.extend([transposed, nn.Sigmoid() if transposed is up[-1] else nn.ReLU()])
    return _Halves(encoder.append(nn.Flatten()), math.prod(middle), decoder)

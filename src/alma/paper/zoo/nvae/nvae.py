"""The hierarchical VAE: each latent group is inferred from the image and the groups above it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from alma.paper.zoo.base import ZooModel
from alma.paper.zoo.gaussians import Gaussian
from alma.paper.zoo.nvae import towers
from alma.paper.zoo.nvae.convolutions import NormalisedConv
from alma.paper.zoo.nvae.flows import flow
from alma.paper.zoo.nvae.nvae_config import NVAEConfig
from alma.paper.zoo.nvae.pixel_distributions import Bernoulli, LogisticMixture
from alma.paper.zoo.nvae.residual_cells import LatentTap, Merge

KL_WARM_UP = 0.3
"""The share of training over which the KL term's weight rises."""


class Group(NamedTuple):
    prior: Gaussian
    posterior: Gaussian
    before_flows: Tensor
    latent: Tensor


class NVAE(ZooModel):
    family = "nvae"
    options = ("sample",)
    gradient_limit = 1.0
    config: NVAEConfig

    def __init__(self, config: NVAEConfig) -> None:
        super().__init__()
        self.config = config
        self.sample = False
        channels, height, width = config.input_shape
        growths = [config.growth(scale) for scale in config.group_scales]
        top, moments = growths[0], 2 * config.latent
        self.prior_ftr0 = nn.Parameter(
            torch.rand(config.decoder_width * top, height // top, width // top)
        )
        self.stem = NormalisedConv(channels, config.encoder_width, 3)
        self.pre_process = towers.preprocess(config)
        self.enc_tower = towers.encoder_tower(config)
        top_width = config.encoder_width * top
        self.enc0 = _head(top_width, top_width, 1).append(nn.ELU())
        self.enc_sampler = nn.ModuleList(
            NormalisedConv(config.encoder_width * growth, moments, 3) for growth in growths
        )
        self.dec_sampler = nn.ModuleList(
            _head(config.decoder_width * growth, moments, 1) for growth in growths[1:]
        )
        self.nf_cells = nn.ModuleList(flow(config.latent) for _ in growths * config.flows)
        self.latents = nn.ModuleList(nn.Identity() for _ in growths)
        self.dec_tower = towers.decoder_tower(config)
        self.post_process = towers.postprocess(config)
        outputs = 1 if channels == 1 else 10 * config.mixtures
        self.image_conditional = _head(config.decoder_width, outputs, 3)

    def forward(self, images: Tensor) -> Tensor:
        self.check_images(images)
        pixels, _ = self.infer(images, self.sample)
        return pixels.draw() if self.sample else pixels.mean()

    def infer(self, images: Tensor, noisy: bool) -> tuple[Bernoulli | LogisticMixture, list[Group]]:
        """Return the distribution of the output, and the groups from coarse to fine."""
        top, taps = self._encode(images)
        groups: list[Group] = []
        signal = self.prior_ftr0.expand(len(images), -1, -1, -1)
        for cell in self.dec_tower:
            if not isinstance(cell, Merge):
                signal = cell(signal)
                continue
            features = top
            if groups:
                tap, remembered = taps.pop()
                features = tap(remembered, signal)
            groups.append(self._group(len(groups), features, signal, noisy))
            signal = cell(signal, groups[-1].latent)
        parameters = self.image_conditional(self.post_process(signal))
        if self.input_shape[0] == 1:
            return Bernoulli(parameters), groups
        return LogisticMixture(parameters, self.config.bits), groups

    def _encode(self, images: Tensor) -> tuple[Tensor, list[tuple[LatentTap, Tensor]]]:
        signal = self.pre_process(self.stem(2 * images - 1))
        taps = []
        for cell in self.enc_tower:
            if isinstance(cell, LatentTap):
                taps.append((cell, signal))
            else:
                signal = cell(signal)
        return self.enc0(signal), taps

    def _group(self, index: int, features: Tensor, signal: Tensor, noisy: bool) -> Group:
        offset = self.enc_sampler[index](features)
        prior = self.dec_sampler[index - 1](signal) if index else torch.zeros_like(offset)
        posterior = _gaussian(prior + offset if self.config.residual_posterior else offset)
        latent = before_flows = posterior.draw() if noisy else posterior.mean
        for step in range(self.config.flows):
            latent = self.nf_cells[index * self.config.flows + step](latent)
        return Group(_gaussian(prior), posterior, before_flows, self.latents[index](latent))

    def kl_per_image(self, group: Group) -> Tensor:
        """Return a group's KL term: exact without flows, and estimated from one draw with them."""
        if self.config.flows:
            log_posterior = group.posterior.log_density(group.before_flows)
            return (log_posterior - group.prior.log_density(group.latent)).sum((1, 2, 3))
        return group.posterior.kl_to(group.prior).sum((1, 2, 3))

    def training_loss(self, images: Tensor, done: float) -> Tensor:
        """Return the negative ELBO in nats per image, its KL term warming up."""
        pixels, groups = self.infer(images, noisy=True)
        kl = torch.stack([self.kl_per_image(group) for group in groups]).sum(0)
        weight = self.config.beta * min(max(done / KL_WARM_UP, 1e-4), 1.0)
        return (weight * kl - pixels.log_likelihood(images).sum((1, 2))).mean()

    def latent_names(self) -> list[str]:
        return [f"latents.{index}" for index in range(len(self.latents))]

    def layer_names(self) -> list[str]:
        early = [f"pre_process.{index}" for index in range(len(self.pre_process))]
        tower = [
            f"enc_tower.{i}" for i, cell in enumerate(self.enc_tower) if type(cell) is not LatentTap
        ]
        return ["stem", *early, *tower, "enc0"]


def _head(inputs: int, outputs: int, size: int) -> nn.Sequential:
    return nn.Sequential(nn.ELU(), NormalisedConv(inputs, outputs, size))


def _gaussian(raw: Tensor) -> Gaussian:
    mean, log_deviation = (5 * (raw / 5).tanh()).chunk(2, dim=1)
    return Gaussian(mean, log_deviation.exp() + 0.01)

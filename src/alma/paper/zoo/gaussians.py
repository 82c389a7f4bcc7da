"""Diagonal Gaussians, and the divergences that variational autoencoders penalise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    """Independent normal variables. Every method works element by element."""

    mean: Tensor
    deviation: Tensor

    def draw(self) -> Tensor:
        return self.mean + self.deviation * torch.randn_like(self.mean)

    def log_density(self, value: Tensor) -> Tensor:
        standard = (value - self.mean) / self.deviation
        return -0.5 * (standard.square() + math.log(2 * math.pi)) - self.deviation.log()

    def kl_to(self, other: "Gaussian") -> Tensor:
        ratio = self.deviation / other.deviation
        offset = (self.mean - other.mean) / other.deviation
        return 0.5 * (offset.square() + ratio.square() - 1) - ratio.log()


def standard_normal_like(value: Tensor) -> Gaussian:
    return Gaussian(torch.zeros_like(value), torch.ones_like(value))


def total_correlation(posterior: Gaussian, codes: Tensor, population: int) -> Tensor:
    """Estimate KL(q(z) ‖ Π_j q(z_j)) from one draw of each posterior in a batch.

    The aggregate q(z) averages the posteriors of all `population` images. Minibatch stratified
    sampling (Chen et al. 2018) estimates it without bias: a code's own image has the weight
    1/population, and the other images of the batch share the rest.
    """
    batch = len(codes)
    own = 1 / max(population, batch)
    weights = codes.new_full((batch, batch), (1 - own) / max(batch - 1, 1)).fill_diagonal_(own)
    densities = posterior.log_density(codes[:, None])  # code × image × dimension
    joint = (densities.sum(2) + weights.log()).logsumexp(1)
    marginals = (densities + weights.log()[:, :, None]).logsumexp(1)
    return (joint - marginals.sum(1)).mean()

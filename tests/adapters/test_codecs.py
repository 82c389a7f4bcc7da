"""A codec that follows CompressAI's convention, without being one of its classes."""

import torch
from torch import nn

import alma
from alma.loading.adapters import adapt
from alma.model import Wanted, traced
from tests.adapters.models import pictures


class Bottleneck(nn.Module):
    def forward(self, y):
        y_hat = y + torch.rand_like(y) - 0.5 if self.training else torch.round(y)
        return y_hat, torch.sigmoid(y_hat + 0.5) - torch.sigmoid(y_hat - 0.5)


class Hyperprior(nn.Module):
    """As in the real ones, the side information fits only where the sides are multiples of 64."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.entropy_bottleneck, self.gaussian_conditional = Bottleneck(), Bottleneck()
        self.h_a, self.h_s = nn.Conv2d(16, 4, 4, 4), nn.ConvTranspose2d(4, 16, 4, 4)
        self.g_a = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GELU(), nn.Conv2d(8, 16, 4, 4))
        self.g_s = nn.Sequential(
            nn.ConvTranspose2d(16, 8, 4, 4), nn.GELU(), nn.ConvTranspose2d(8, 3, 4, 4)
        )
        self.g_a[2].weight.data *= 30

    def forward(self, x):
        y = self.g_a(x)
        z_hat, z_likelihoods = self.entropy_bottleneck(self.h_a(y))
        y_hat, y_likelihoods = self.gaussian_conditional(y)
        likelihoods = {"y": y_likelihoods * self.h_s(z_hat).sigmoid(), "z": z_likelihoods}
        return {"likelihoods": likelihoods, "x_hat": self.g_s(y_hat)}


def test_any_size_is_padded_in_the_centre_and_cropped_back():
    codec, images = Hyperprior(), pictures(height=50, width=101)
    found = adapt(codec)(images)
    assert codec.training
    canvas = torch.zeros(2, 3, 64, 128)
    canvas[..., 7:57, 13:114] = images
    torch.testing.assert_close(found, codec.eval()(canvas)["x_hat"][..., 7:57, 13:114])


def test_the_latent_is_the_analysis_before_rounding():
    codec, images = Hyperprior(), pictures(height=64, width=64)
    with traced(adapt(codec), images) as tracer:
        (latent,) = tracer.trace(images, Wanted(output=False), [0, 1]).latents
    torch.testing.assert_close(latent, codec.g_a(images))


def test_the_rounding_is_named_and_repaired():
    result = alma.attack(Hyperprior(), pictures(height=60, width=60), steps=20)
    places = [(b.operation, b.module, b.repaired) for b in result.blockers]
    assert places == [("round", "codec.gaussian_conditional", True)]
    assert (result.damage > 2 * result.noise_damage).all()


def test_the_same_names_with_another_answer_are_not_a_codec():
    class Plain(Hyperprior):
        def forward(self, x):
            return self.g_s(self.g_a(x))

    assert adapt(Plain()) is None

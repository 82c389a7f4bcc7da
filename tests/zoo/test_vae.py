"""The losses of the flat VAEs, against closed forms."""

import math

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.paper.zoo.families import build
from alma.paper.zoo.gaussians import Gaussian, total_correlation
from alma.paper.zoo.vqvae import Codebook
from tests.zoo.support import assert_within, pictures


def correlated_posteriors(correlation, count=1000, deviation=0.4):
    """Return posteriors whose mixture is a standard bivariate normal with that correlation."""
    variance = 1 - deviation**2
    covariance = torch.tensor([[variance, correlation], [correlation, variance]])
    means = torch.randn(count, 2) @ torch.linalg.cholesky(covariance).T
    return Gaussian(means, torch.full_like(means, deviation))


def test_gaussian_agrees_with_torch_distributions():
    first, second = torch.tensor([[0.3, 0.5], [-1.0, 2.0]])
    assert_within(
        Gaussian(*first).kl_to(Gaussian(*second)),
        kl_divergence(Normal(*first), Normal(*second)),
        1e-6,
    )
    assert_within(Gaussian(*first).log_density(second), Normal(*first).log_prob(second), 1e-6)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_total_correlation_of_a_bivariate_normal(correlation):
    with seeded(0):
        posterior = correlated_posteriors(correlation)
        estimate = total_correlation(posterior, posterior.draw(), population=100_000)
    assert estimate.item() == pytest.approx(-math.log(1 - correlation**2) / 2, abs=0.06)


def test_total_correlation_of_codes_that_each_identify_their_image():
    # Both q(z) and every q(z_j) are then 1/N of the code's own posterior.
    means = 100.0 * torch.arange(4)[:, None].expand(4, 3)
    estimate = total_correlation(Gaussian(means, torch.ones(4, 3)), means, population=50)
    assert estimate.item() == pytest.approx((3 - 1) * math.log(50), abs=1e-4)


def test_tc_vae_puts_beta_on_the_total_correlation_alone():
    model = build("tc-vae", "small", (1, 4, 4), latent=2, beta=6.0)
    model.training_set_size = 2
    means = torch.tensor([[10.0, 10.0], [-10.0, -10.0]])
    penalty = model.penalty(Gaussian(means, torch.ones(2, 2)), means)
    assert penalty.item() == pytest.approx(100 + (6 - 1) * math.log(2), abs=1e-3)


def test_paper_loss_is_proportional_to_summed_error_plus_beta_times_mean_kl():
    model, images = build("beta-vae", "paper", (3, 64, 64)), pictures(2, side=64)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.fc1.bias.fill_(10.0)
        loss = model.training_loss(images, 0.0)
    authors = (images - 0.5).square().sum() + 5 * 10**2 / 2
    assert loss.item() == pytest.approx(authors.item() / 2, rel=1e-5)


def test_the_authors_loss_sets_the_summed_error_against_the_mean_kl():
    model, images = build("beta-vae", "small", (3, 8, 8), loss="authors"), pictures(3, side=8)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.fc1.bias.fill_(10.0)
        loss = model.training_loss(images, 0.0)
    error = (images - 0.5).square().sum().item()
    assert 3 * loss.item() == pytest.approx(error + 5 * 10**2 / 2, rel=1e-5)


def test_the_authors_tc_loss_where_each_code_identifies_its_image():
    # The information is then log N, and the total correlation (d − 1) log N.
    model = build("tc-vae", "small", (1, 4, 4), latent=3, loss="authors")
    means, images = torch.tensor([[10.0] * 3, [-10.0] * 3]), torch.rand(2, 1, 4, 4)
    posterior = Gaussian(means, torch.ones(2, 3))
    loss = model.authors_loss(images, torch.full_like(images, 0.5), posterior, means)
    assert loss.item() == pytest.approx((32 + 1 + 10 * 2) * math.log(2) + 10**2 / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "remedy"),
    [("vq-vae", {}, "Omit --loss"), ("tc-vae", {"beta": 2.0}, "Omit --beta")],
)
def test_the_authors_loss_is_refused_where_they_have_none(family, options, remedy):
    with pytest.raises(AlmaError, match=remedy):
        build(family, "small", (3, 8, 8), loss="authors", **options)


def test_codebook_gives_the_nearest_code_and_passes_the_gradient_through():
    codebook = Codebook(2, 2)
    codebook.codes.data = torch.eye(2)
    vectors = torch.tensor([0.6, 0.8]).reshape(1, 2, 1, 1).requires_grad_()
    output = codebook(vectors).flatten()
    assert output.tolist() == [0.0, 1.0]
    (output @ torch.tensor([2.0, 3.0])).backward()
    assert vectors.grad.flatten().tolist() == [2.0, 3.0]

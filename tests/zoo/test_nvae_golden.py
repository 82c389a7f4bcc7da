"""NVAE against the numbers and the key list of the original program."""

import pytest
import torch
from safetensors.torch import load_file

from alma.errors import AlmaError
from alma.model.weights.checkpoints import entries_under, read_checkpoint
from alma.paper.zoo.families import build
from alma.paper.zoo.nvae.pixel_distributions import LogisticMixture
from alma.paper.zoo.recognition import read_model
from tests.support import shared
from tests.zoo.support import assert_within, listed_shapes, recording, shapes

GROUPS = range(8)


@pytest.fixture(scope="module")
def golden():
    return load_file(shared("formats/nvae_tiny_expected.safetensors"))


@pytest.fixture(scope="module")
def model():
    return read_model(shared("formats/nvae_tiny.pt"))


@pytest.fixture
def stored_noise(golden, monkeypatch):
    normal = iter([golden[f"noisy.eps.{k}"] for k in GROUPS])
    uniform = iter([golden["noisy.u_mix"], golden["noisy.u_pix"]])
    monkeypatch.setattr(torch, "randn_like", lambda like: next(normal))
    monkeypatch.setattr(torch, "rand_like", lambda like: next(uniform))


def test_activations_latents_and_reconstruction_match(model, golden):
    expected = entries_under("act.", golden) | {"image_conditional": golden["logits"]}
    expected |= {name: golden[f"z.{k}"] for k, name in enumerate(model.latent_names())}
    with recording(model, expected) as calls:
        assert_within(model(golden["x"]), golden["recon"], 1e-4)
    assert len(calls) == 19 + 1 + 8
    for name, output in calls:
        assert_within(output, expected[name], 1e-4, name)


def test_posteriors_match(model, golden):
    _, groups = model.infer(golden["x"], noisy=False)
    for k in GROUPS:
        assert_within(groups[k].posterior.mean, golden[f"mu.{k}"], 1e-4)
        assert_within(groups[k].posterior.deviation, golden[f"sigma.{k}"], 1e-4)


def test_gradient_matches(model, golden):
    images = golden["x"].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(images).square().sum(), images)
    assert_within(gradient, golden["grad_x"], 1e-3)


def test_log_likelihood_matches(golden):
    pixels = LogisticMixture(golden["logits"], bits=8)
    assert_within(pixels.log_likelihood(golden["x"]), golden["log_prob"], 0.05)


def test_stochastic_pass_matches(model, golden, stored_noise):
    pixels, groups = model.infer(golden["x"], noisy=True)
    assert_within(pixels.mean(), golden["noisy.recon"], 1e-4)
    for k in GROUPS:
        assert_within(groups[k].latent, golden[f"noisy.z.{k}"], 1e-4)
        assert_within(model.kl_per_image(groups[k]), golden["noisy.kl"][:, k], 0.02)
    log_q = sum(g.posterior.log_density(g.before_flows).sum((1, 2, 3)) for g in groups)
    log_p = sum(g.prior.log_density(g.latent).sum((1, 2, 3)) for g in groups)
    assert_within(log_q, golden["noisy.log_q"], 0.02)
    assert_within(log_p, golden["noisy.log_p"], 0.02)


def test_sample_option_draws_latents_and_pixels(golden, stored_noise):
    model = read_model(shared("formats/nvae_tiny.pt"), sample=True)
    assert_within(model(golden["x"]), golden["noisy.sample"], 1e-4)


def test_paper_architecture_has_the_published_keys_and_shapes():
    listed = listed_shapes("formats/nvae_celeba64_keys.tsv")
    with torch.device("meta"):
        model = build("nvae", "paper", (3, 64, 64))
    assert shapes(model) == {k: v for k, v in listed.items() if "weight_normalized" not in k}
    assert sum(parameter.numel() for parameter in model.parameters()) == 153_281_364
    assert len(model.latent_names()) == 35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch_instance": "res_elu"}, "res_elu cells"),
        ({"num_latent_scales": 1, "num_groups_per_scale": 1}, "single latent group"),
        ({"num_mixture_dec": 1}, "Gaussian output"),
        ({"num_nf": 1}, "unexpected: nf_cells"),
        ({"num_nf": None}, "senseless settings"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, message, tmp_path):
    checkpoint = read_checkpoint(shared("formats/nvae_tiny.pt"))
    vars(checkpoint["args"]).update(settings)
    torch.save({key: checkpoint[key] for key in ("args", "state_dict")}, tmp_path / "changed.pt")
    with pytest.raises(AlmaError, match=message):
        read_model(tmp_path / "changed.pt")

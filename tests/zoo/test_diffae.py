"""DiffAE's sampler against exact cases, its gradient option, and its checkpoints' layout."""

import math

import pytest
import torch

from alma.errors import AlmaError
from alma.paper.zoo.diffae import diffusion
from alma.paper.zoo.diffae.diffae import DiffAE
from alma.paper.zoo.diffae.diffae_config import DiffAEConfig
from alma.paper.zoo.recognition import read_model
from tests.zoo.support import assert_within, pictures, random_model, recording

TINY = DiffAEConfig((3, 8, 8), 4, 4, (1, 2), (1, 2, 2), (1,), (1,))


def test_time_grid_has_a_whole_stride():
    assert list(diffusion.time_grid(3)) == [0, 334, 668]
    assert list(diffusion.time_grid(250)) == list(range(0, 997, 4))


@pytest.mark.parametrize("steps", [-1, 0, 1, 37, 999, 1001])
def test_step_counts_without_a_grid_are_refused(steps):
    with pytest.raises(AlmaError, match="Choose 2 to 36"):
        diffusion.time_grid(steps)


def test_predicting_no_noise_only_rescales():
    state = torch.tensor([0.01, -0.02], dtype=torch.float64)
    rendered = diffusion.render(lambda state, time: 0 * state, state, 2)
    share = math.prod(1 - (1e-4 + 0.0199 * time / 999) for time in range(501))
    assert_within(rendered, state / math.sqrt(share), 1e-12)


def test_inversion_recovers_the_noise_that_an_exact_predictor_sees():
    image, noise = torch.tensor([[0.5, -0.2], [1.5, -0.7]], dtype=torch.float64)

    def exact(state, time):
        share = diffusion.SIGNAL_SHARE[time]
        return (state - math.sqrt(share) * image) / math.sqrt(1 - share)

    start = math.sqrt(1 - 1e-4) * image + 0.01 * noise
    assert_within(diffusion.invert(exact, start, 5), noise, 1e-9)


def test_by_default_the_encoder_runs_first_and_the_sampler_keeps_no_graph():
    model = random_model("diffae")
    model.configure(inversion_steps=3, render_steps=2)
    with recording(model, ["encoder", "out"]) as calls:
        output = model(pictures(1).requires_grad_())
    assert [name for name, _ in calls] == ["encoder", *["out"] * 5]
    assert model.encoder_only
    assert not output.requires_grad


def test_gradient_through_the_sampler_matches_finite_differences():
    model = random_model("diffae").double()
    model.configure(gradient=True, inversion_steps=2, render_steps=2)
    images, direction = pictures(1).double().requires_grad_(), 1e-6 * pictures(1, seed=1).double()
    (gradient,) = torch.autograd.grad(model(images).sum(), images)
    change = (model(images + direction).sum() - model(images - direction).sum()) / 2
    assert (gradient * direction).sum().item() == pytest.approx(change.item(), rel=1e-4)
    assert not model.encoder_only


def test_gradient_option_shortens_the_published_sampler():
    model = DiffAE(TINY).eval()
    model.configure(gradient=True)
    with recording(model, ["out"]) as calls, torch.no_grad():
        model(pictures(1))
    assert len(calls) == 10 + 10


def save_like_lightning(path, averaged, settings):
    weights = {f"ema_model.{name}": value for name, value in averaged.items()}
    weights |= {f"model.{name}": 0 * value for name, value in averaged.items()}
    weights |= {"x_T": torch.zeros(1, 3, 8, 8), "ema_model.latent_net.weight": torch.zeros(1)}
    torch.save({"state_dict": weights, "hyper_parameters": settings}, path)
    return path


def test_checkpoint_gives_its_averaged_weights_and_settings_from_their_shapes(tmp_path):
    averaged = DiffAE(TINY).state_dict()
    model = read_model(save_like_lightning(tmp_path / "last.ckpt", averaged, {"net_ch": 99}))
    assert model.config == TINY
    torch.testing.assert_close(model.state_dict(), averaged, atol=0, rtol=0)


def test_checkpoints_that_would_compute_something_else_are_refused(tmp_path):
    weights, path = DiffAE(TINY).state_dict(), tmp_path / "last.ckpt"
    with pytest.raises(AlmaError, match="net_beatgans_attn_head = 4"):
        read_model(save_like_lightning(path, weights, {"net_beatgans_attn_head": 4}))
    unet = {name: value for name, value in weights.items() if not name.startswith("encoder.")}
    with pytest.raises(AlmaError, match="without an encoder"):
        read_model(save_like_lightning(tmp_path / "ddpm.ckpt", unet, {}))

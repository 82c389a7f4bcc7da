"""DiffAE against the numbers and the key list of the original program."""

import pytest
import torch
from safetensors.torch import load_file

from alma.model.weights.checkpoints import entries_under
from alma.paper.zoo.diffae import diffusion
from alma.paper.zoo.families import build
from alma.paper.zoo.recognition import read_model
from tests.support import shared
from tests.zoo.support import assert_within, listed_shapes, recording, shapes


@pytest.fixture(scope="module")
def golden():
    return load_file(shared("formats/diffae_tiny_expected.safetensors"))


@pytest.fixture(scope="module")
def model():
    return read_model(shared("formats/diffae_tiny.ckpt"), inversion_steps=5, render_steps=4)


def path_of(walk, model, code, start, steps):
    """Return the state after each step."""
    states, predict = [], model.noise_predictor(code)

    def watched(state, time):
        states.append(state)
        return predict(state, time)

    with torch.no_grad():
        last = walk(watched, start, steps)
    return torch.stack([*states[1:], last])


def test_activations_code_and_noise_match(model, golden):
    expected = entries_under("act.", golden)
    with recording(model, expected) as calls:
        assert_within(model.encoder(golden["x"]), golden["z_sem"], 1e-4)
        assert_within(model.unet(golden["x_t"], golden["t"], golden["z_sem"]), golden["eps"], 1e-4)
    assert len(calls) == 21
    for name, output in calls:
        assert_within(output, expected[name], 1e-4 if name.startswith("encoder") else 5e-4, name)


def test_sinusoid_matches(model, golden):
    inputs = []
    with model.time_embed.time_embed.register_forward_pre_hook(lambda _, x: inputs.extend(x)):
        model.time_embed(golden["t"], torch.float32)
    assert_within(inputs[0], golden["t_sinusoid"], 5e-4)


def test_gradient_matches(model, golden):
    images = golden["x"].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model.encoder(images).square().sum(), images)
    assert_within(gradient, golden["grad_x"], 1e-4)


def test_schedule_matches(golden):
    shares = torch.tensor(diffusion.SIGNAL_SHARE, dtype=torch.float64)
    assert_within(shares, golden["alpha_bar"], 1e-12)


def test_inversion_matches_at_every_step(model, golden):
    path = path_of(diffusion.invert, model, golden["z_sem"], golden["x"], 5)
    assert_within(path, golden["invert_path"], 1e-3)
    assert_within(path[-1], golden["x_T"], 1e-3)


def test_rendering_matches_at_every_step(model, golden):
    path = path_of(diffusion.render, model, golden["z_sem"], golden["x_T"], 4)
    assert_within(path, golden["render_path"], 1e-3)
    assert_within((path[-1] + 1) / 2, golden["render"], 1e-3)


def test_whole_reconstruction_matches_in_pixel_units(model, golden):
    assert_within(model((golden["x"] + 1) / 2), golden["render"], 1e-2)


def test_published_files_default_to_the_published_step_counts(model):
    assert (model.config.inversion_steps, model.config.render_steps) == (250, 20)


def test_paper_architecture_has_the_published_keys_and_shapes():
    listed = listed_shapes("formats/diffae_ffhq256_keys.tsv")
    with torch.device("meta"):
        model = build("diffae", "paper", (3, 256, 256))
    assert shapes(model) == entries_under("ema_model.", listed)
    assert len(model.layer_names()) == 29

"""The wrapper: what it finds in a model, and that it leaves no trace."""

import contextlib
import random
import warnings
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import alma
from alma.model import Wanted, traced
from tests.support import Wrapped, damage_of

Named = namedtuple("Named", "x reconstruction")


@dataclass
class Returned:
    z: torch.Tensor
    image: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda y, x: (y, x.mean(), None),
        lambda y, x: [x, y],
        lambda y, x: [2 * x - 1, torch.ones_like(x), y],
        lambda y, x: {"input": x.clone(), "likelihoods": {"y": x[:, 0]}, "x_hat": y},
        lambda y, x: Named(x, y),
        lambda y, x: Returned(x[:, :1], y),
        lambda y, x: (y.flatten(1), x.flatten(1)),
        lambda y, x: torch.distributions.Normal(y, 1),
    ],
)
def test_the_reconstruction_is_found_and_never_the_input(vae, images, pack):
    model = alma.Autoencoder(Wrapped(vae, lambda inner, x: pack(inner(x), x)))
    assert torch.equal(model(images), vae(images))


def test_an_odd_return_value_is_an_error_until_the_user_picks(vae, images):
    model = Wrapped(vae, lambda inner, x: {"input": x, "halves": inner(x).chunk(2, dim=2)})
    with pytest.raises(alma.AlmaError, match="output="):
        alma.attack(model, images, 0.01)
    picked = alma.Autoencoder(model, output=lambda r: torch.cat(r["halves"], dim=2))
    assert torch.equal(picked(images), vae(images))


def test_a_denoisers_corrupted_input_is_not_taken_for_its_output(vae, images):
    model = Wrapped(vae, lambda inner, x: (inner(x), x + 0.01 * torch.randn_like(x)))
    with pytest.raises(alma.AlmaError, match=r"\[0\] and \[1\].*output="):
        alma.attack(model, images, 0.01)


def test_a_models_own_train_method_decides_its_evaluation_mode():
    class Switched(nn.Linear):
        gain = 1

        def train(self, mode=True):
            self.gain = 1 if mode else 10
            return super().train(mode)

        def forward(self, x):
            return self.gain * x

    model = nn.Sequential(Switched(1, 1))
    assert alma.attack(model, torch.full((2, 1), 0.5), 0.1, steps=2).mean_damage == pytest.approx(1)
    assert alma.Autoencoder(model)(torch.ones(1, 1)) == 10 and model[0].gain == 1


def test_eps_and_damage_are_in_pixel_units_whatever_the_models_range(vae, images):
    mean, std = torch.tensor([0.4, 0.5, 0.6])[:, None, None], 0.25
    signed = Wrapped(vae, lambda inner, x: 2 * inner((x + 1) / 2) - 1)
    normalised = Wrapped(vae, lambda inner, x: (inner(x * std + mean) - mean) / std)
    for model in (
        alma.Autoencoder(signed, value_range=(-1, 1)),
        alma.Autoencoder(normalised, mean=(0.4, 0.5, 0.6), std=std),
    ):
        result = alma.attack(model, images, 8 / 255, steps=5)
        torch.testing.assert_close(result.damage, damage_of(vae, images, result.adversarial))


def test_an_encoder_and_a_decoder_make_a_model(vae, images):
    encoder = Wrapped(vae, lambda inner, x: (inner.posterior(x).mean, x.sum()))
    model = alma.Autoencoder(encoder=encoder, decoder=nn.Sequential(vae.fc3, vae.decoder))
    with traced(model, images) as tracer:
        trace = tracer.trace(images, Wanted(latents=True), [])
    assert torch.equal(trace.output, vae(images))
    assert torch.equal(trace.latents[0], vae.posterior(images).mean)


def test_each_tap_holds_its_own_calls_output_in_execution_order():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.last, self.first = (
                nn.ReLU(inplace=True),
                nn.Linear(4, 6),
                nn.Linear(6, 4),
            )

        def forward(self, x):
            return self.act(self.last(self.act(self.act(self.first(x)) - 0.1)))

    model, x = Model(), torch.rand(5, 6)
    with traced(alma.Autoencoder(model), x) as tracer:
        names = [tap.name for tap in tracer.layers()]
        taps = tracer.trace(x, Wanted(layers=True), []).layers
    first = model.first(x)
    last = model.last((first.relu() - 0.1).relu())
    assert names == ["first", "act", "act#2", "last", "act#3"]
    assert first.min() < 0
    expected = (first, first.relu(), (first.relu() - 0.1).relu(), last, last.relu())
    assert all(map(torch.equal, taps, expected))


def test_the_latent_is_the_mean_head_and_not_a_channel_gate():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.gate = nn.Conv2d(1, 2, 3, 1, 1), nn.Linear(2, 2)
            self.mean, self.variance = nn.Linear(128, 8), nn.Linear(128, 8)
            self.back = nn.Linear(8, 64)

        def forward(self, x):
            h = self.stem(x)
            h = (h * self.gate(h.mean((2, 3)))[..., None, None]).flatten(1)
            return self.back(self.mean(h) + self.variance(h).exp() * torch.randn(len(x), 8))

    with traced(alma.Autoencoder(Model()), torch.rand(2, 1, 8, 8)) as tracer:
        assert [tap.name for tap in tracer.layout.latents] == ["mean"]


class Fidgety(nn.Module):
    """Changes itself, its input and every global generator whenever it runs."""

    def __init__(self, fail_at):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
        self.register_buffer("calls", torch.zeros(()))
        self.fail_at, self.log = fail_at, []

    def forward(self, x):
        self.calls += 1
        self.body[2].weight.data.clamp_(-0.1, 0.1)
        self.log.append(random.random() + np.random.rand())
        self.last = x
        if self.calls >= self.fail_at:
            raise KeyboardInterrupt
        return self.body(x.mul_(2) + 0.01 * torch.randn_like(x)).round()


def state_of(model, images):
    modules = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
        for m in model.modules()
    ]
    parameters = [
        (p.requires_grad, p.stride(), p.data_ptr(), None if p.grad is None else p.grad.tolist())
        for p in model.parameters()
    ]
    values = {name: value.tolist() for name, value in model.state_dict().items()}
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    return modules, parameters, values, generators, list(model.log), images.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("fail_at", [1, 5, 20, 10**6])
@pytest.mark.parametrize(
    "job",
    [
        lambda model, x: alma.attack(model, x, 0.03, steps=10, objective="alma"),
        lambda model, x: alma.audit(model, x, 0.03, steps=2),
        lambda model, x: alma.conditioning(model, x, estimator="jacobian"),
    ],
)
def test_everything_comes_back_as_it_went_in_also_after_an_error(job, fail_at):
    model, images = Fidgety(fail_at), torch.rand(2, 3, 8, 8)
    model.body[2].eval().bias.requires_grad_(False)
    model.body[0].weight.grad = torch.ones_like(model.body[0].weight)
    before = state_of(model, images)
    with contextlib.suppress(KeyboardInterrupt):
        job(model, images)
    assert state_of(model, images) == before


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_weaken_the_attack(vae, images, context):
    expected = alma.attack(vae, images, 0.03, steps=5).damage
    with context():
        assert torch.equal(alma.attack(vae, images.clone(), 0.03, steps=5).damage, expected)


def test_a_scripted_model_gets_the_output_attack(vae, images):
    plain = nn.Sequential(vae.encoder, vae.fc1, vae.fc3, vae.decoder)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(plain)
    found, expected = (alma.attack(model, images, 0.03, steps=10) for model in (scripted, plain))
    assert found.mean_damage == pytest.approx(expected.mean_damage, rel=0.01)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"latent": "middle"}, "does not have"),
        ({"latent": "fc2"}, "never calls"),
        ({"value_range": (1, 0)}, "value_range"),
        ({"mean": (0.1, 0.2)}, "3 channels"),
    ],
)
def test_a_wrong_hint_is_named(vae, images, hints, message):
    with pytest.raises(alma.AlmaError, match=message):
        alma.attack(alma.Autoencoder(vae, **hints), images, 0.03)

"""Diagnosis and repair of blocked gradients, over many spellings of each kind."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import alma
from alma import demo
from alma.gradients import Relaxation, diagnose
from alma.model import Wanted, traced
from benchmarks.bottlenecks import FAMILIES, Bottlenecked, expert_damage, rounded
from tests.support import Wrapped, damage_of

EPS = 8 / 255
IMAGES = demo.crops(6).take(range(6))
SPELLINGS = [(family, name) for family, kind in FAMILIES.items() for name in kind.spellings]


@cache
def expert(family):
    return expert_damage(FAMILIES[family], IMAGES, EPS, restarts=1, steps=30)


@pytest.mark.parametrize(("family", "spelling"), SPELLINGS)
def test_the_default_attack_matches_an_experts_at_equal_steps(family, spelling):
    model = Bottlenecked(FAMILIES[family].spellings[spelling])
    result = alma.attack(model, IMAGES, EPS, steps=30)
    # Inside NumPy we cannot see where the thresholds are, and only pass the gradient through.
    assert result.mean_damage >= (0.7 if spelling == "numpy" else 0.9) * expert(family)
    torch.testing.assert_close(result.damage, damage_of(model, IMAGES, result.adversarial))
    assert result.blockers and all(blocker.repaired for blocker in result.blockers)
    assert any(blocker.source.startswith("bottlenecks.py:") for blocker in result.blockers)


@pytest.mark.parametrize(("family", "spelling"), SPELLINGS)
def test_repairs_change_no_forward_value(family, spelling):
    model = Bottlenecked(FAMILIES[family].spellings[spelling])
    with traced(alma.Autoencoder(model), IMAGES) as tracer:
        noisy = (IMAGES + EPS * torch.randn_like(IMAGES).sign()).clamp(0, 1)
        diagnosis = diagnose(tracer, tracer.trace(IMAGES, Wanted(), []), noisy, Wanted())
        images = IMAGES.clone().requires_grad_()
        trace = diagnosis.trace(tracer, images, Wanted(), [], Relaxation(torch.ones(6)))
        assert torch.equal(trace.output, model(IMAGES))
        assert torch.autograd.grad(trace.output.sum(), images)[0].flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("family", "kind", "operation"),
    [
        ("rounding", "zero", "round"),
        ("saturated", "saturated", "tanh"),
        ("codebook", "cut", "argmin"),
        ("sparse", "sparse", "topk"),
    ],
)
def test_the_blocker_is_named_by_kind_and_operation(family, kind, operation):
    model = Bottlenecked(next(iter(FAMILIES[family].spellings.values())))
    (blocker,) = alma.attack(model, IMAGES, EPS, steps=1).blockers
    assert (blocker.kind, blocker.operation) == (kind, operation)


@pytest.mark.parametrize(
    "step",
    [
        lambda z: z,
        lambda z: 3 * torch.tanh(z / 3),
        lambda z: z.clamp(-4, 4),
        lambda z: torch.where(z > 0, z, 0.9 * z),
        lambda z: z * torch.sigmoid(z) + z / 2,
        lambda z: z + 1e-3 * z.mean(1, keepdim=True).detach(),
        lambda z: (z.argmax(1), (z > 0).sum(), z)[2],
    ],
)
def test_a_smooth_model_raises_no_alarm(step):
    assert alma.attack(Bottlenecked(step), IMAGES, EPS, steps=1).blockers == ()


def test_a_side_branch_without_a_gradient_raises_no_alarm(vae):
    def forward(inner, x):
        features = inner.encoder(x)
        return inner.decode(inner.fc1(features)), inner.fc2(features.detach())

    assert alma.attack(Wrapped(vae, forward), IMAGES, EPS, steps=1).blockers == ()


def test_sampled_bits_get_a_gradient():
    model = Bottlenecked(lambda z: 2 * torch.bernoulli(torch.sigmoid(3 * z)) - 1)
    repaired, blind = (
        alma.attack(model, IMAGES, EPS, objective="output", steps=30, repairs=on)
        for on in (True, False)
    )
    assert repaired.mean_damage > 2 * blind.mean_damage


def test_a_sample_without_a_gradient_is_attacked_as_well_as_one_with():
    cut, kept = (
        alma.attack(
            Bottlenecked(lambda z, how=how: getattr(Normal(z, 0.3), how)()), IMAGES, EPS, steps=20
        )
        for how in ("sample", "rsample")
    )
    assert cut.mean_damage > 0.95 * kept.mean_damage


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hidden", [lambda z: rounded(z), lambda z: (2 * z).long() / 2])
def test_a_skip_connection_does_not_hide_a_blocker_that_alma_cannot_see(hidden):
    blocked = Bottlenecked(torch.jit.trace(hidden, torch.ones(2, 64)))
    (blocker,) = alma.attack(
        Wrapped(blocked, lambda inner, x: x + inner(x)), IMAGES, EPS, steps=1
    ).blockers
    assert (blocker.kind, blocker.module, blocker.repaired) == ("unknown", "inner.vae.fc3", False)


def test_a_universal_attack_gets_the_same_repairs(crops):
    model, options = Bottlenecked(rounded), {"universal": True, "objective": "output", "steps": 30}
    repaired, blind = (
        alma.attack(model, crops[:16], EPS, repairs=on, **options) for on in (True, False)
    )
    assert repaired.mean_damage > 1.5 * blind.mean_damage


class Opaque(nn.Module):
    """Leaves PyTorch in a shape that nothing can match up."""

    def forward(self, z):
        return torch.from_numpy(
            np.concatenate([np.round(2 * row.numpy()) / 2 for row in z]).reshape(z.shape)
        )


def test_a_users_surrogate_gets_through_what_alma_cannot_see(vae):
    model = nn.Sequential(vae.encoder, vae.fc1, Opaque(), vae.fc3, vae.decoder)
    unaided = alma.attack(model, IMAGES, EPS, steps=30)
    assert [(b.kind, b.module, b.repaired) for b in unaided.blockers] == [("unknown", "2", False)]
    assert unaided.mean_damage > 1.5 * unaided.noise_damage.mean()
    aided = alma.attack(
        alma.Autoencoder(model, surrogates={"2": lambda z: z}), IMAGES, EPS, steps=30
    )
    assert [(b.operation, b.repaired) for b in aided.blockers] == [("your surrogate", True)]
    assert aided.mean_damage > unaided.mean_damage
    torch.testing.assert_close(aided.damage, damage_of(model, IMAGES, aided.adversarial))


def test_a_running_average_inside_forward_stays_out_of_the_graph():
    def quantise(z):
        model.average.mul_(0.9).add_(z.detach().mean(0))
        return rounded(z)

    model = Bottlenecked(quantise)
    model.register_buffer("average", torch.zeros(64))
    assert alma.attack(model, IMAGES, EPS, steps=30).mean_damage > 0.9 * expert("rounding")
    assert not model.average.requires_grad and not model.average.any()

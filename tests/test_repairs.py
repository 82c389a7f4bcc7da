"""Diagnosis and repair of blocked gradients, over many spellings of each kind."""

from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import alma
from alma import demo
from alma.gradients import Diagnosis, Relaxation, diagnose
from alma.model import Wanted, traced
from benchmarks.bottlenecks import FAMILIES, Bottlenecked, expert_damage, rounded
from tests.support import Wrapped, damage_of

EPS = 8 / 255
IMAGES = demo.crops(6).take(range(6))
SPELLINGS = [(family, name) for family, kind in FAMILIES.items() for name in kind.spellings]


@cache
def expert(family):
    return expert_damage(FAMILIES[family], IMAGES, EPS, restarts=1, steps=30)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "spelling"), SPELLINGS)
def test_the_default_attack_matches_an_experts_at_equal_steps(family, spelling):
    model = Bottlenecked(FAMILIES[family].spellings[spelling])
    result = alma.attack(model, IMAGES, EPS, steps=30)
    assert result.mean_damage >= 0.9 * expert(family)
    torch.testing.assert_close(result.damage, damage_of(model, IMAGES, result.adversarial))
    assert result.blockers and all(blocker.repaired for blocker in result.blockers)
    assert any(blocker.source.startswith("bottlenecks.py:") for blocker in result.blockers)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("context", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cut", [lambda z: z, torch.Tensor.detach])
def test_a_layer_carries_the_gradient_past_a_cut(context, cut):
    def step(z):
        with context():
            z = nn.functional.linear(cut(z), torch.eye(64))
        return z.clone()

    model, plain = Bottlenecked(step), Bottlenecked(lambda z: z)
    with traced(alma.Autoencoder(model), IMAGES) as tracer:
        images, widths = IMAGES.clone().requires_grad_(), Relaxation(torch.ones(6))
        output = Diagnosis().trace(tracer, images, Wanted(), [], widths).output
        found, true = (torch.autograd.grad(y.sum(), images)[0] for y in (output, plain(images)))
    torch.testing.assert_close(found, true)


@pytest.mark.slow
def test_inputs_that_prefer_different_surrogates_are_refined_in_the_same_calls(monkeypatch):
    def noting(own, softness):
        widths.append(own)
        return Relaxation(own, softness)

    model, calls, widths = Bottlenecked(rounded), [], []
    monkeypatch.setattr("alma.search.climb.Relaxation", noting)
    model.register_forward_pre_hook(lambda _, given: calls.append(given[0].requires_grad))
    # A chosen distance leaves out the switches and the patterns.
    result = alma.attack(model, demo.crops(12).take(range(12)), EPS, distance="wasserstein")
    assert all("surrogate" in method for method in result.methods)
    assert any(len(own.unique()) > 1 for own in widths)
    assert sum(calls) <= 400 + 10  # the diagnosis makes small calls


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


def rounded_unseen(z):
    """Stands for a compiled extension, of whose operations no function mode hears."""
    with torch._C.DisableTorchFunction():
        return rounded(z)


def test_a_skip_connection_does_not_hide_a_blocker_that_alma_cannot_see():
    blocked = Bottlenecked(rounded_unseen)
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
    def forward(self, z):
        return rounded_unseen(z)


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


def scripted_rounding(z):
    rows = []
    for row in range(z.shape[0]):
        with torch.no_grad():
            rows.append((2 * z[row] + 100.5).long() if z.shape[1] > 1 else z[row].long())
    return (torch.stack(rows) - 100) / 2


@pytest.mark.slow
def test_a_cast_in_a_loop_over_the_rows_is_attacked_as_hard_as_one_of_the_batch():
    steps = scripted_rounding, lambda z: ((2 * z + 100.5).long() - 100) / 2
    looped, whole = (alma.attack(Bottlenecked(step), IMAGES, EPS, steps=60) for step in steps)
    assert looped.mean_damage == pytest.approx(whole.mean_damage, rel=0.04)


class Named(NamedTuple):
    output: torch.Tensor
    code: torch.Tensor


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        vae = alma.load(demo.MODEL).module
        self.encoder = nn.Sequential(vae.encoder, vae.fc1)
        self.decoder = nn.Sequential(vae.fc3, vae.decoder)

    def forward(self, x, levels: int = 2):
        code = self.encoder(x).mul_(levels).round_() / levels
        return Named(self.decoder(code), code)


def traced_step(family, spelling):
    return Bottlenecked(torch.jit.trace(FAMILIES[family].spellings[spelling], torch.randn(2, 64)))


SCRIPTS = {
    "module": ("rounding", lambda: torch.jit.script(Scripted())),
    "loop": ("rounding", lambda: Bottlenecked(torch.jit.script(scripted_rounding))),
    "assignment": ("binary", lambda: traced_step("binary", "assignment")),
    "exp": ("saturated", lambda: traced_step("saturated", "exp")),
    "index": ("codebook", lambda: traced_step("codebook", "index")),
    "embedding": ("codebook", lambda: traced_step("codebook", "embedding")),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCRIPTS)
def test_torchscript_is_repaired_like_plain_code(name):
    (family, make), call = SCRIPTS[name], vars(torch._C.ScriptMethod)["__call__"]
    result = alma.attack(nn.Sequential(make()), IMAGES, EPS, steps=30)
    assert result.mean_damage >= 0.9 * expert(family)
    assert all(blocker.repaired and blocker.kind != "opaque" for blocker in result.blockers)
    assert vars(torch._C.ScriptMethod)["__call__"] is call


OUTSIDE = {
    "row by row": lambda z: torch.from_numpy(
        np.stack([np.round(2 * row.detach().numpy()) / 2 for row in z])
    ),
    "each row back": lambda z: torch.stack(
        [torch.tensor(np.floor(2 * row.numpy() + 0.5)) / 2 for row in z.detach()]
    ),
    "transposed": lambda z: torch.tensor(np.rint(2 * z.detach().numpy()).T.astype("int8")).T / 2,
    "lists": lambda z: torch.tensor([[round(2 * v) / 2 for v in row] for row in z.tolist()]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_step_outside_pytorch_that_treats_each_value_alone_is_measured(name):
    result = alma.attack(Bottlenecked(OUTSIDE[name]), IMAGES, EPS, steps=30)
    assert result.mean_damage >= 0.9 * expert("rounding")
    assert all(blocker.repaired and blocker.kind == "cut" for blocker in result.blockers)


def test_values_that_leave_only_to_be_logged_raise_no_alarm():
    log = []
    model = Bottlenecked(lambda z: log.append(z.detach().numpy().mean()) or z)
    assert alma.attack(model, IMAGES, EPS, steps=1).blockers == ()


def test_a_running_average_inside_forward_stays_out_of_the_graph():
    def quantise(z):
        model.average.mul_(0.9).add_(z.detach().mean(0))
        return rounded(z)

    model = Bottlenecked(quantise)
    model.register_buffer("average", torch.zeros(64))
    assert alma.attack(model, IMAGES, EPS, steps=30).mean_damage > 0.9 * expert("rounding")
    assert not model.average.requires_grad and not model.average.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [4, 12, 64])
@pytest.mark.parametrize(("level", "offset"), [(0, 0), (3, 0), (0, 10)])
def test_noise_that_a_linear_model_cancels_shows_no_blocker(level, offset, width, dtype):
    # The noise has no mean, so whatever the output does is rounding.
    mean = nn.Linear(width, width, dtype=dtype)
    nn.init.constant_(mean.weight, 1 / width), nn.init.constant_(mean.bias, offset)
    model = alma.Autoencoder(nn.Sequential(mean), value_range=None)
    noise = torch.tensor([-0.1, 0.1], dtype=dtype).repeat_interleave(width // 2)
    for clean in level + torch.randn(30, 2, width, dtype=dtype):
        with traced(model, clean) as tracer:
            reference = tracer.trace(clean, Wanted(), [])
            assert not diagnose(tracer, reference, clean + noise, Wanted()).blockers

"""`alma.Adversary`: the attack for a user's own training loop."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import alma
from tests import models
from tests.support import ROOT
from tests.test_long_runs import TWO_WORKERS, run

pytestmark = pytest.mark.usefixtures("undrawn")

EPS = 8 / 255


def normalised():
    return nn.Sequential(
        nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.ConvTranspose2d(4, 3, 4, 4)
    )


def test_the_loss_is_the_damage_with_a_gradient_through_both_passes(images):
    model = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.ConvTranspose2d(4, 3, 4, 4))
    adversary = alma.Adversary(model, EPS)
    loss, attacked = adversary.loss(images), adversary(images)
    expected = (model(attacked) - model(images)).flatten(1).norm(dim=1).mean()
    assert loss.shape == () and loss.item() == pytest.approx(expected.item(), rel=1e-4)
    found, wanted = (torch.autograd.grad(3 * v, list(model.parameters())) for v in (loss, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def test_it_follows_the_weights_to_a_linear_models_known_optimum():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Identity())
    adversary = alma.Adversary(alma.Autoencoder(model, value_range=None), 0.5, norm="l2")
    rows = torch.randn(8, 6)
    for axis, gain in ((0, 8.0), (4, 20.0)):
        model[0].weight.data = torch.eye(6).index_fill(1, torch.tensor(axis), 0)
        model[0].weight.data[axis, axis] = gain
        assert adversary.loss(rows).item() == pytest.approx(0.5 * gain, rel=0.01)


def test_it_leaves_modes_gradients_statistics_and_random_state_alone(images):
    model = normalised()
    model[2].eval(), model[3].bias.requires_grad_(False)
    task = model(images).square().mean()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loss = alma.Adversary(model, EPS).loss(images)
    assert [layer.training for layer in model] == [True, True, False, True]
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    (task + loss).backward()
    assert model[3].bias.grad is None and model[0].weight.grad.any()


def test_it_examines_the_model_once_and_takes_few_passes(images):
    model, calls = normalised(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    adversary = alma.Adversary(model, EPS)
    adversary.loss(images), calls.clear(), adversary.loss(images[:3])
    assert len(calls) <= 6


def test_autocast_changes_nothing_and_the_users_own_pass_keeps_its_gradient(images):
    model = normalised().eval()
    expected = alma.Adversary(model, EPS).loss(images)
    with torch.autocast("cpu", torch.bfloat16):
        loss, output = alma.Adversary(model, EPS).loss(images), model(images)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert output.dtype == torch.bfloat16 and output.requires_grad


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_also_scores_a_validation_batch(images, context):
    adversary = alma.Adversary(normalised(), EPS)
    with context():
        loss = adversary.loss(images.clone())
    assert not loss.requires_grad and loss > 0 and adversary.loss(images).requires_grad


def test_the_gradient_reaches_an_encoder_behind_rounding(images):
    model = models.codec().requires_grad_()
    alma.Adversary(model, EPS).loss(images).backward()
    assert next(model.vae.encoder.parameters()).grad.any()


@pytest.mark.slow
@given(st.sampled_from([None, 1, 3]), st.sampled_from([0.0, 0.25]), st.floats(0.3, 2))
def test_the_attacked_batch_keeps_every_limit(most, increment, eps):
    model = alma.Autoencoder(nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 5)), value_range=None)
    rows, tolerance = torch.rand(3, 5), torch.tensor([0, 1, 1, 0.5, 1])
    limits = {"tolerance": tolerance, "bounds": (0, 1), "increment": increment, "max_changed": most}
    attacked = alma.Adversary(model, eps, steps=1, **limits)(rows)
    change = attacked.double() - rows
    assert (change.abs() <= eps * tolerance + 1e-7).all() and change.any()
    assert attacked.min() >= 0 and attacked.max() <= 1 and (change != 0).sum(1).max() <= (most or 5)
    assert not increment or ((change / increment).round() - change / increment).abs().max() < 1e-5


def test_a_bad_batch_is_refused_with_its_cause(images):
    adversary = alma.Adversary(normalised(), EPS)
    adversary(images)
    batches = {"one tensor": [images], "NaN": images / 0 * 0, "Divide them by 255": images * 255}
    for cause, batch in batches.items():
        with pytest.raises(alma.AlmaError, match=cause):
            adversary.loss(batch)


@pytest.mark.slow
def test_the_manuals_training_loop_lowers_the_damage(vae, crops):
    page = (ROOT / "docs/defence.md").read_text()
    (loop,) = (block for block in page.split("```") if "adversary.loss(batch))" in block)
    unseen = crops[1::16]
    before = alma.attack(vae, unseen, EPS, steps=10).mean_damage
    exec(loop.removeprefix("python"), {"model": vae, "loader": crops[::2].split(4)})
    assert alma.attack(vae, unseen, EPS, steps=10).mean_damage < 0.95 * before


PARALLEL = """
import copy, torch, alma
from torch import distributed, nn

distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Linear(3, 6))
batches, alone = torch.rand(2, 4, 6), copy.deepcopy(model)
parallel = nn.parallel.DistributedDataParallel(model)
shared, single = alma.Adversary(parallel, 0.1), alma.Adversary(alone, 0.1)
for with_task in (False, True):
    def loss(adversary, module, batch):
        return adversary.loss(batch) + (module(batch).square().mean() if with_task else 0)

    model.zero_grad()
    loss(shared, parallel, batches[distributed.get_rank()]).backward()
    state, total = copy.deepcopy(alone.state_dict()), 0
    for batch in batches:
        alone.load_state_dict(state)
        found = torch.autograd.grad(loss(single, alone, batch), alone[0].weight)
        total = total + found[0] / 2
    torch.testing.assert_close(model[0].weight.grad, total)
distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_parallel_processes_get_the_mean_gradient_with_or_without_a_pass_of_their_own(tmp_path):
    (tmp_path / "loop.py").write_text(PARALLEL)
    done = run([*TWO_WORKERS[:-2], str(tmp_path / "loop.py")])
    assert done.returncode == 0, done.stderr

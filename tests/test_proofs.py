"""No legal change passes a proof's bound, and the bound is tight where the optimum is known."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from torch import nn

import alma
from alma.goals import Damage, FalseAlarm, Hide
from alma.proofs.bounds import Value, bound
from alma.proofs.network import Layer, Linear, Network
from alma.proofs.reader import read
from alma.proofs.relaxations import Clamp, Square, Tanh
from alma.proofs.totals import Squares
from benchmarks.proofs import case
from tests.support import Wrapped, shared


def raw(module):
    return alma.Autoencoder(module, value_range=None)


@torch.no_grad()
def score_of(model, goal, attacked, clean):
    if isinstance(goal, Damage):
        return (model(attacked) - model(clean)).flatten(1).norm(dim=1)
    return (model(attacked) - attacked).square().flatten(1).mean(1)


def random_network(kinds):
    layers = []
    for kind in kinds:
        layers += [nn.Linear(4, 4), nn.BatchNorm1d(4), kind()]
    inner = nn.Sequential(*layers, nn.Linear(4, 4))
    for weight in inner.parameters():
        nn.init.normal_(weight)
    inner(torch.randn(8, 4))
    return raw(Wrapped(inner, lambda f, x: f(x) + 0.5 * f[:3](x) + 0.7 * x).eval())


def points_of(low, high, switch):
    """Return every corner of a box, and samples of it in which the last value is on or off."""
    corners = torch.tensor([*itertools.product([0.0, 1.0], repeat=len(low))])
    shares = torch.cat([corners, torch.rand(3000, len(low))])
    if switch:
        shares[:, -1] = shares[:, -1].round()
    return (low + shares * (high - low)).clamp(low, high)


@pytest.mark.slow
@settings(max_examples=3, phases=[Phase.generate])  # shrinking a seed teaches nothing
@given(st.integers(0, 2**31), st.sampled_from([0.3, 1e-6, 0.02, 2.0]))
def test_no_sampled_corner_or_attacked_point_passes_the_bound(seed, eps):
    torch.manual_seed(seed)
    curves = [nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid]
    model = random_network([curves[n] for n in torch.randperm(4)[: 1 + seed % 3]])
    # Exporting is most of the time, so the three goals share one reading.
    with mock.patch("alma.proofs.prover.read", return_value=read(model, torch.ones(1, 4))):
        for kind in (Hide, FalseAlarm, Damage):
            assert_sound(model, kind, eps, *(torch.rand(3) < 0.5).tolist())


def assert_sound(model, kind, eps, switch, frozen, tighten):
    rows, tolerance = torch.randn(6, 4), torch.tensor([1.0, 0.5, not frozen, 1 / eps])
    rows[:, -1] = rows[:, -1] > 0
    floor, ceiling = torch.tensor([-1.0, -9, -9, 0]), torch.tensor([9.0, 1, 9, 1])
    reach = eps * tolerance
    tolerance[-1] *= 1.01
    low = (rows - reach).maximum(floor.minimum(rows))
    high = (rows + reach).minimum(ceiling.maximum(rows))
    seen = [
        score_of(model, kind(0), points_of(low[n], high[n], switch), rows[n : n + 1])
        for n in range(6)
    ]
    worst = torch.stack([scores.min() if kind is Hide else scores.max() for scores in seen])
    goal = kind(float(worst.quantile(0.5)))
    limits = {"tolerance": tolerance, "bounds": (floor, ceiling), "goal": goal}
    limits["increment"] = torch.tensor([0.0, 0, 0, switch])

    proof = alma.prove(model, rows, eps, steps=2, splits=20, tighten=tighten, **limits)
    attacked = alma.attack(model, rows, eps, steps=40, seed=1, **limits).adversarial

    found = [score_of(model, goal, points, rows) for points in (attacked, proof.adversarial)]
    for scores in (worst, *found):
        assert (goal.sign * (proof.bound - scores) >= 0).all()
        assert not (proof.proved & goal.met(scores)).any()
    assert torch.equal(proof.broken, goal.met(found[1]))
    assert ((low - 1e-6 <= proof.adversarial) & (proof.adversarial <= high + 1e-6)).all()
    assert not switch or set(proof.adversarial[:, -1].tolist()) <= {0, 1}
    assert proof.bound[~proof.broken].isfinite().all()


def random_layers(depth, width):
    """Return a network in which every layer reads every earlier one, with no rounding."""
    leaky = Clamp(*torch.tensor([0, torch.inf, 0.1], dtype=torch.float64))
    curves = [(leaky, Tanh(), Tanh(-0.5, 0.5, 0.5))[n] for n in torch.randint(3, (depth,))]
    exact, layers = Linear({}, torch.zeros(width).double()), []
    for number, curve in enumerate([*curves, Square()]):
        matrices = dict(enumerate(torch.randn(number + 1, width, width).double()))
        layers.append(Layer(Linear(matrices, torch.randn(width).double()), exact, curve))
    return Network(tuple(layers), gain=1, inputs=width)


@settings(max_examples=20, phases=[Phase.generate])
@given(st.integers(0, 2**31), st.integers(0, 3), st.sampled_from([1, -1]))
def test_each_box_of_a_split_stays_above_its_floor_and_its_line(seed, depth, sign):
    torch.manual_seed(seed)
    network, (low, aim) = random_layers(depth, 3), torch.randn(2, 20, 3).double()
    high = low + torch.rand(20, 3) * torch.logspace(-3, 1, 20)[:, None]
    found = bound(Value(network, Squares(), sign), low, high, aim, 0 * aim, steps=30)
    points = low + (high - low) * points_of(torch.zeros(3), torch.ones(3), False)[:500, None]
    values = sign * (network(points.flatten(0, 1)).view_as(points) - aim).square().sum(2)
    line = found.line_floor + ((points - low.where(found.line > 0, high)) * found.line).sum(2)
    assert (values >= line.maximum(found.floor) - 1e-9).all()
    torch.testing.assert_close(found.floor[0], values[:, 0].min(), rtol=0.05, atol=0.01)


@given(st.floats(-30, 30), st.floats(0, 30), st.floats(-2, 2))
def test_a_band_holds_its_curve_and_touches_it(low, width, slope):
    low, high, slope = (torch.tensor([v], dtype=torch.float64) for v in (low, low + width, slope))
    z = low + (high - low) * torch.linspace(0, 1, 20001, dtype=torch.float64)
    leaky = Clamp(*torch.tensor([0, 6, 0.1], dtype=torch.float64))
    for curve in (Tanh(), Tanh(0.5, 0.5, 0.5), Tanh(-0.5, 0.5, 0.5), leaky, Square()):
        (below, above), gaps = curve.band(slope, low, high), curve(z) - slope * z
        assert -1e-12 <= gaps.min() - below < 5e-3
        assert -1e-12 <= above - gaps.max() < 5e-3


def test_the_bound_on_a_linear_detector_is_within_a_percent_of_the_optimum():
    module, rows, eps = nn.Sequential(nn.Linear(20, 5), nn.Linear(5, 20)), torch.randn(8, 20), 0.5
    proof = alma.prove(raw(module), rows, eps, goal=Hide(0.3), tighten=True, steps=2)
    with torch.no_grad():
        matrix = (module[1].weight @ module[0].weight - torch.eye(20)).double()
        residuals = (module(rows) - rows).double()
    best = [lsq_linear(matrix, -r, (-eps, eps), method="bvls").cost * 2 / 20 for r in residuals]
    best = torch.tensor(best)
    assert ((0.99 * best <= proof.bound) & (proof.bound <= best)).all()
    assert torch.equal(proof.proved, best > 0.3)
    assert torch.equal(proof.broken, best <= 0.3)
    assert proof.proved.any() and proof.broken.any()


def spike(x, place):
    """The identity, except within 0.001 of `place`, where the error rises to 1."""
    return x + (1 - 1000 * (x - torch.tensor(place)).abs().sum(1, True)).relu()


@pytest.mark.slow
def test_a_split_finds_a_spike_that_the_attack_misses_and_it_becomes_the_attack():
    model = raw(Wrapped(nn.Identity(), lambda _, x: spike(x, [0.03, -0.06])))
    rows, goal = torch.zeros(1, 2), FalseAlarm(0.25)
    options = {"goal": goal, "steps": 5, "repairs": False}
    assert not alma.attack(model, rows, 0.1, **options).succeeded
    assert alma.prove(model, rows, 0.1, goal=goal, steps=5, splits=0).open
    proof = alma.prove(model, rows, 0.1, goal=goal, steps=5)
    assert proof.broken and score_of(model, goal, proof.adversarial, rows) > 0.25


@pytest.mark.slow
def test_the_models_own_rounding_is_within_the_margin():
    # In exact arithmetic this is the identity, with no error at all. In float32 it is a staircase.
    model = raw(Wrapped(nn.Identity(), lambda _, x: (x + 2.0**20) - 2.0**20))
    rows, goal = torch.zeros(1, 2), FalseAlarm(1e-3)
    proof = alma.prove(model, rows, 0.1, goal=goal, steps=2, splits=5, tighten=True)
    real = score_of(model, goal, torch.full((1, 2), 0.0625), rows)
    assert goal.met(real) and proof.bound >= real and not proof.proved


def test_a_model_that_can_overflow_is_not_proved():
    def overflows(_, x):  # NaN beyond 0.35, which counts as the attacker's win
        huge = x.relu() * 1e30 * 1e9
        return (huge - huge) * 1e-30 * 1e-30 + 5

    model = raw(Wrapped(nn.Identity(), overflows))
    assert not alma.prove(model, torch.zeros(1, 2), 1, goal=Hide(0.1), steps=1, splits=5).proved


def test_the_model_and_the_random_state_come_back_and_a_row_past_the_threshold_is_broken():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    rows, before = torch.rand(3, 4), {k: v.clone() for k, v in module.state_dict().items()}
    state = torch.get_rng_state()
    proof = alma.prove(module, rows, 0.01, goal=Hide(100), steps=2)
    assert proof.already.all() and proof.broken.all() and not proof.bound.any()
    assert module.training and module[0].weight.requires_grad
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_most_of_the_plants_rows_are_settled_and_no_proved_one_is_broken(monkeypatch):
    monkeypatch.setattr("benchmarks.proofs.SHARED", shared("plant").parent)
    model, rows, options = case("plant", "hide")
    proof = alma.prove(model, rows[::100], 0.02, effort="quick", **options)
    assert proof.open.float().mean() <= 0.1 and proof.broken.any()
    attack = alma.attack(model, rows[::100][proof.proved], 0.02, seed=1, **options)
    assert (attack.score >= proof.bound[proof.proved]).all() and not attack.succeeded.any()

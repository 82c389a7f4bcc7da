"""Blame names the layer that was made to amplify, however the function is written."""

import copy
import math
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import alma
from alma import demo
from alma.auditing.baseline import Finished
from alma.blame import attribution as blaming
from alma.blame.attribution import blame
from alma.model import traced
from tests.support import ROOT, Wrapped, shared, summary_of

EPS = 8 / 255


class Ripple(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, h):
        return ripple(h, self.scale)


def ripple(h, scale=0.5):
    return h + 0.3 * scale * torch.sin(h / (0.05 * scale))


@torch.no_grad()
def planted(model, name, inputs):
    """Put a ripple, called `name.1`, behind a module."""
    module, seen = model.get_submodule(name), []
    with module.register_forward_hook(lambda *passed: seen.append(float(passed[-1].std()))):
        model(inputs)
    model.set_submodule(name, nn.Sequential(module, Ripple(seen[0])))
    return model


def blame_of(model, clean, attacked=None, **hints):
    if attacked is None:
        signs = torch.randn(clean.shape, generator=torch.Generator().manual_seed(1)).sign()
        attacked = clean + 0.02 * signs
    with traced(alma.Autoencoder(model, value_range=None, **hints), clean) as tracer:
        return blame(tracer, clean, attacked, range(len(clean)))


def gains(found):
    return {one.name: one.gain for one in found}


def dense():
    layers = nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 6), nn.Linear(6, 24), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(24, 12))


def arena(name):
    return runpy.run_path(str(shared("arena/models.py")))[name]()


def test_a_linear_layer_gets_the_ratio_by_which_it_favours_the_attack():
    # Inputs vary along (1, 1), and the attack is along (1, -1). Layer 1 stretches the attack's
    # direction 5 times as much, and the others stretch both alike.
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    favouring = torch.tensor([[3.0, -2.0], [-2.0, 3.0]])
    for layer, weight in zip(model, (7 * torch.eye(2), favouring, torch.eye(2) / 9), strict=True):
        layer.weight.data = weight
    clean = torch.randn(8, 1).repeat(1, 2)
    found = blame_of(model, clean, clean + torch.tensor([0.01, -0.01]))
    assert gains(found) == pytest.approx({"0": 1, "1": 5, "2": 1}, rel=1e-3)
    assert found[0].effect == pytest.approx(5, rel=1e-3)


@pytest.mark.parametrize("name", ["0", "1", "2", "3", "4", "5"])
def test_a_ripple_is_first_and_confirmed_wherever_it_is_planted(name):
    rows = torch.randn(16, 12)
    found = blame_of(planted(dense(), name, rows), rows)
    assert (found[0].name, found[0].kind, found[0].place) == (f"{name}.1", "Ripple", "in")
    assert found[0].confirmed and found[0].gain > 1.5 * found[1].gain
    assert [one.gain for one in found] == sorted(gains(found).values(), reverse=True)
    assert sorted(one.position for one in found) == list(range(len(found)))


@pytest.mark.parametrize(
    ("function", "label"),
    [
        (lambda m, x: m(ripple(x)), "before inner.0"),
        (lambda m, x: m[3:](ripple(m[:3](x))), "before inner.3"),
        (lambda m, x: m[3:](torch.from_numpy(ripple(m[:3](x)).detach().numpy())), "before inner.3"),
        (lambda m, x: ripple(m(x), 0.1), "after inner.5"),
    ],
)
def test_a_function_between_modules_counts_under_the_nearest(function, label):
    assert blame_of(Wrapped(dense(), function), torch.randn(16, 12))[0].label == label


def test_intervention_clears_a_layer_that_amplifies_what_the_output_hardly_reads():
    parts = nn.ModuleDict({"main": dense(), "side": Ripple(0.5)})
    model = Wrapped(parts, lambda m, x: m["main"](x) + 1e-4 * m["side"](x))
    side = next(one for one in blame_of(model, torch.randn(16, 12)) if one.name == "inner.side")
    assert side.growth > 2 and side.gain == pytest.approx(1, abs=0.01) and not side.confirmed


@settings(max_examples=8)
@given(st.integers(0, 1000), st.floats(0.5, 3))
def test_rescaling_units_and_undoing_it_changes_no_gain(seed, decades):
    torch.manual_seed(seed)
    rows = torch.randn(16, 12)
    model = planted(dense(), "3", rows)
    rescaled, scales = copy.deepcopy(model), 10 ** (decades * (2 * torch.rand(24) - 1))
    rescaled[0].weight.data *= scales[:, None]
    rescaled[0].bias.data *= scales
    rescaled[2].weight.data /= scales
    assert gains(blame_of(rescaled, rows)) == pytest.approx(gains(blame_of(model, rows)), rel=0.01)


def test_working_in_place_changes_no_gain_and_no_tensor():
    rows, model = torch.randn(16, 12), dense()
    expected, kept = gains(blame_of(model, rows)), rows.clone()
    model[1].inplace = model[4].inplace = True
    state = torch.get_rng_state()
    assert gains(blame_of(model, rows)) == pytest.approx(expected, rel=1e-4)
    assert torch.equal(rows, kept) and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_sequence_model_with_time_first_and_its_own_noise():
    def forward(m, x):
        states, _ = m["rnn"](m["fault"](x.transpose(0, 1)))
        return m["out"](states + 0.01 * torch.randn_like(states)).transpose(0, 1)

    parts = {"fault": Ripple(0.5), "rnn": nn.LSTM(3, 8), "out": nn.Linear(8, 3)}
    model, series = Wrapped(nn.ModuleDict(parts), forward), torch.randn(8, 10, 3)
    found = blame_of(model, series)
    assert found[0].name == "inner.fault" and found[0].confirmed
    assert found == blame_of(model, series)


def test_a_layer_in_front_of_experts_whose_shapes_depend_on_the_data():
    def forward(m, x):
        h, y = m["fault"](x), torch.zeros_like(x)
        for expert, chosen in ((m["low"], h[:, 0] < 0), (m["high"], h[:, 0] >= 0)):
            if chosen.any():
                y[chosen] = expert(h[chosen])
        return y

    low = dense()
    parts = nn.ModuleDict({"fault": Ripple(0.5), "low": low, "high": copy.deepcopy(low)})
    assert blame_of(Wrapped(parts, forward), torch.randn(16, 12))[0].name == "inner.fault"


def test_the_layer_at_which_values_stop_being_finite_is_first():
    clean = torch.rand(8, 12) + 0.01
    parts = nn.ModuleDict({"first": nn.Identity(), "root": Wrapped(None, lambda _, x: x.sqrt())})
    parts["rest"] = dense()
    model = Wrapped(parts, lambda m, x: m["rest"](m["root"](m["first"](x))))
    found = blame_of(model, clean, clean - 0.1)
    assert (found[0].name, found[0].gain) == ("inner.root", math.inf)


def test_one_picture_is_enough(images):
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.ConvTranspose2d(8, 3, 4, 2, 1))
    assert blame_of(planted(model, "0", images), images[:1])[0].name == "0.1"


def test_blank_inputs_give_no_blame():
    assert blame_of(dense(), torch.zeros(4, 12)) == ()


def test_following_a_part_of_large_layers_gives_the_same_gains(vae, images, monkeypatch):
    model = planted(vae, "fc1", images)
    expected = blame_of(model, images)
    monkeypatch.setattr(blaming, "_MOST_VALUES", 1024)
    found = blame_of(model, images)
    assert found[0].name == expected[0].name == "fc1.1"
    assert found[0].gain == pytest.approx(expected[0].gain, rel=0.05)


def test_the_passes_do_not_grow_with_depth_or_data():
    model, batches = nn.Sequential(*(dense() for _ in range(20))), []
    rows = torch.randn(500, 12)
    with traced(alma.Autoencoder(model, value_range=None), rows[:3]) as tracer:
        model.register_forward_pre_hook(lambda _, given: batches.append(len(given[0])))
        assert blame(tracer, rows, rows + 0.1, range(500))
    assert len(batches) <= 32 and max(batches) == 8


@pytest.mark.slow
def test_an_audit_stores_blame_that_does_not_depend_on_the_batch_size(tmp_path):
    rows = torch.randn(12, 14)
    model = alma.Autoencoder(planted(demo.detector(), "encoder.2", rows), value_range=None)
    # The same change each time, so that only blame's own use of batches could differ.
    options = {"objective": "output", "steps": 1}
    whole = alma.audit(model, rows, 0.01, out=tmp_path, **options).results[0].blame
    single = alma.audit(model, rows, 0.01, batch_size=1, **options).results[0].blame
    assert whole[0].name == "encoder.2.1"
    assert gains(single) == pytest.approx(gains(whole), rel=1e-3)
    stored = summary_of(tmp_path)["results"][0]["blame"]
    assert {one["name"]: one["gain"] for one in stored} == gains(whole)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_has_nothing_to_name_and_the_audit_says_so():
    model = alma.Autoencoder(torch.jit.script(dense()), value_range=None)
    result = alma.audit(model, torch.randn(4, 12), 0.1, steps=2).results[0]
    assert result.blame == () and "TorchScript" in result.blame_note


def test_an_older_run_opens_with_no_blame():
    result = Finished.open(ROOT / "tests/samples/released-bc4564c/audit-finished").summary.results[
        0
    ]
    assert result.blame == () and "before alma assigned blame" in result.blame_note


@pytest.mark.parametrize(("name", "label"), [("vq", "codebook"), ("saturated", "before decoder.0")])
def test_a_trained_bottleneck_is_first(name, label, images):
    model = arena(name)
    attacked = alma.attack(model, images, EPS, steps=10).adversarial
    assert blame_of(model, images, attacked)[0].label == label

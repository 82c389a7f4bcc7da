"""Models of windows that take time first, return one row, or mix the inputs of a batch."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import alma
from alma.goals import FalseAlarm, Hide
from tests.support import Wrapped, table_of

pytestmark = pytest.mark.usefixtures("undrawn")


class Recurrent(nn.Module):
    def __init__(self, kind, batch_first, **options):
        super().__init__()
        torch.manual_seed(0)
        self.layer = kind(3, 6, batch_first=batch_first, **options)
        self.last = nn.Linear(12 if options else 6, 3)

    def forward(self, x):
        return self.last(self.layer(x)[0])


def raw(module, **hints):
    return alma.Autoencoder(module, value_range=None, **hints)


def as_table(windows):
    return pd.DataFrame(windows.flatten(0, 1).numpy(), columns=list("abc"))


WINDOWS = torch.randn(12, 5, 3, generator=torch.Generator().manual_seed(0))
DATA = {
    "tensor": (WINDOWS, {}),
    "tensor, ntc": (WINDOWS, {"layout": "ntc"}),
    "table": (as_table(WINDOWS), {"window": 5, "stride": 5, "columns": list("abc")}),
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    ("kind", "options"), [(nn.GRU, {}), (nn.LSTM, {"bidirectional": True}), (nn.RNN, {})]
)
def test_a_layer_that_takes_time_first_gives_what_its_twin_does(kind, options, data):
    windows, reading = DATA[data]
    twin = Recurrent(kind, True, **options)
    found = alma.attack(
        raw(Recurrent(kind, False, **options)), windows, 3.0, goal=Hide(0.05), steps=60, **reading
    )
    errors = [(twin(x) - x).square().mean((1, 2)) for x in (WINDOWS, found.adversarial)]
    torch.testing.assert_close(found.clean_score, errors[0])
    assert (errors[0] > 0.05).all() and (errors[1] <= 0.05).all() and found.succeeded.all()


def test_hmc_refuses_a_latent_that_has_time_first():
    with pytest.raises(alma.AlmaError, match="first axis counts the inputs"):
        alma.defend(raw(Recurrent(nn.GRU, False)), WINDOWS, 0.1, method="hmc")


def test_windows_with_time_last_reach_a_layer_that_takes_time_first():
    found = alma.attack(raw(Recurrent(nn.GRU, False)), WINDOWS.mT, 0.1, goal=Hide(0.05), steps=2)
    errors = (Recurrent(nn.GRU, True)(WINDOWS) - WINDOWS).square().mean((1, 2))
    torch.testing.assert_close(found.clean_score, errors)


MIXERS = {
    "from earlier rows": lambda x: x + 0.1 * (x.cumsum(0) - x),
    "from later rows": lambda x: x + 0.1 * (x.flip(0).cumsum(0).flip(0) - x),
    "from the row before": lambda x: x + 0.1 * torch.cat([0 * x[:1], x[:-1]]),
    "by their mean, with noise": lambda x: x - 0.1 * x.mean(0) + 0.01 * torch.randn_like(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXERS)
def test_any_mixing_of_rows_is_found_and_the_remedy_settles_it(name):
    model, rows = Wrapped(nn.Identity(), lambda inner, x: MIXERS[name](inner(x))), WINDOWS[:, 0]
    doubted = alma.audit(raw(model), rows, 0.1, steps=40).summary
    assert "independent" in [check.name for check in doubted.headline.checks if not check.passed]
    with pytest.warns(UserWarning, match="others in its batch"):
        alma.attack(raw(model), rows, 0.1, steps=2)
    alone = alma.audit(raw(model, batch=1), rows, 0.1, steps=40).summary
    gain = 0.9 if "mean" in name else 1  # of the model on one row by itself
    assert "independent" not in [check.name for check in alone.headline.checks]
    for summary in (doubted, alone):
        assert summary.headline.mean_damage == pytest.approx(gain * 0.1 * 3**0.5, rel=0.01)


ONE_ROW = {
    "kept axis": (True, lambda inner, x: inner(x)[:, -1:]),
    "dropped axis": (True, lambda inner, x: inner(x)[:, -1]),
    "in a tuple": (True, lambda inner, x: (inner(x)[:, -1], x.sum())),
    "time first": (False, lambda inner, x: inner(x)[-1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("name", ONE_ROW)
def test_the_last_row_is_set_against_the_last_row(name, data, tmp_path):
    (batch_first, function), (windows, reading) = ONE_ROW[name], DATA[data]
    model = raw(Wrapped(Recurrent(nn.GRU, batch_first), function))
    alma.audit(model, windows, 0.1, goal=FalseAlarm(50), steps=4, out=tmp_path, **reading)
    errors = (Recurrent(nn.GRU, True)(WINDOWS) - WINDOWS)[:, -1].square().mean(1)
    clean = [float(row["clean_score"]) for row in table_of(tmp_path)]
    assert clean == pytest.approx(errors.tolist(), rel=1e-5)


def test_a_dense_model_of_the_last_row_gets_no_new_axis():
    linear = nn.Linear(3, 3)
    model = raw(Wrapped(linear, lambda inner, x: inner(x)[:, -1:]))
    found = alma.attack(model, WINDOWS, 0.1, goal=Hide(1e-9), steps=2, layout="ntc")
    errors = (linear(WINDOWS) - WINDOWS)[:, -1].square().mean(1)
    torch.testing.assert_close(found.clean_score, errors)


def test_a_model_of_the_middle_row_is_set_against_that():
    model = raw(Wrapped(nn.Identity(), lambda inner, x: 0.9 * inner(x)[:, 2]))
    found = alma.attack(model, WINDOWS, 0.1, goal=Hide(1e-9), steps=2)
    torch.testing.assert_close(found.clean_score, (0.1 * WINDOWS[:, 2]).square().mean(1))


@pytest.mark.slow
def test_a_model_of_the_last_row_is_defended_and_loaded_again(tmp_path):
    model = raw(Wrapped(nn.Linear(3, 3), lambda inner, x: inner(x)[:, -1:]))
    windows = torch.from_numpy(np.random.default_rng(0).normal(size=(40, 5, 3))).float()
    defended = alma.defend(model, windows, 0.1, steps=3, effort="quick", out=tmp_path)
    assert torch.equal(alma.load(tmp_path, base=model)(windows), defended(windows))
    assert defended(windows).shape == (40, 1, 3)


@pytest.mark.parametrize("size", [None, "own"])
def test_a_classifier_is_refused_in_a_few_passes_with_a_goal_that_works(vae, photos, images, size):
    classifier = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 1000))
    passes, smooth = [], nn.Conv2d(3, 3, 3, padding=1)
    smooth.register_forward_hook(lambda *_: passes.append(1))
    with pytest.raises(alma.AlmaError, match="classifier") as refusal:
        alma.attack(nn.Sequential(smooth, classifier), photos, size=size)
    assert len(passes) <= 10
    names = {"classifier": classifier, "cross_entropy": nn.functional.cross_entropy}
    goal = eval(str(refusal.value).partition("goal=")[2].rstrip("."), names)
    found = alma.attack(vae, images, goal=goal, steps=5)
    assert (found.score > found.clean_score).all()

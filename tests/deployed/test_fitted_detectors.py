"""PyOD's detectors, scikit-learn's scalers, and the scores that detectors have of their own."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import alma
from alma.goals import FalseAlarm, Hide
from tests.support import Wrapped, summary_of, table_of

pytestmark = pytest.mark.usefixtures("undrawn")


def readings(count, noise=0.05, seed=0, constant=False):
    """Six sensors in very different units, driven by two hidden causes."""
    draws, mixing = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(2, 6))
    values = draws.normal(size=(count, 2)) @ mixing + noise * draws.normal(size=(count, 6))
    frame = pd.DataFrame(values * [1, 50, 0.01, 3, 1, 900] + 40, columns=list("abcdef"))
    return frame.assign(valve=2.0) if constant else frame


def fitted_pyod(kind="AutoEncoder", constant=False, **options):
    from pyod.models.auto_encoder import AutoEncoder
    from pyod.models.vae import VAE

    shared = {"epoch_num": 4, "lr": 0.01, "verbose": 0, "device": "cpu", **options}
    if kind == "VAE":
        detector = VAE(encoder_neuron_list=[16], decoder_neuron_list=[16], **shared)
    else:
        detector = AutoEncoder(hidden_neuron_list=[16, 4], **shared)
    return detector.fit(readings(600, constant=constant).to_numpy())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"constant": True}, {"preprocessing": False}], ids=str)
def test_an_audit_reports_the_rows_that_predict_then_passes(options, tmp_path):
    detector = fitted_pyod(**options)
    frame = readings(200, noise=0.9, seed=1, constant=options.get("constant", False))
    before, weights = detector.predict(frame.to_numpy()), copy_of(detector.model)
    eps = 0.3 if detector.preprocessing else 300
    audit = alma.audit(detector, frame, eps=eps, goal="hide", steps=60, out=tmp_path)
    attacked = pd.read_csv(tmp_path / "tables/00/attacked.csv", float_precision="round_trip")
    hidden = (before == 1) & (detector.predict(attacked.to_numpy()) == 0)
    assert [row["succeeded"] == "1" for row in table_of(tmp_path)] == hidden.tolist()
    assert 0 < audit.results[0].succeeded == hidden.sum() < before.sum()
    assert audit.results[0].candidates == before.sum()
    unit = detector.X_std + 1e-8 if detector.preprocessing else 1
    assert ((attacked - frame).abs().to_numpy() <= 1.001 * eps * unit).all()
    assert all(map(torch.equal, weights, copy_of(detector.model)))


def copy_of(module):
    return [tensor.clone() for tensor in module.state_dict().values()]


@pytest.mark.slow
def test_an_attack_returns_rows_that_the_detector_can_be_given():
    detector, rows = fitted_pyod(), readings(60, seed=2).to_numpy()
    result = alma.attack(detector, rows, eps=0.5, goal="false-alarm", steps=30)
    alarms = detector.predict(result.adversarial.numpy()) == 1
    assert result.succeeded.any()
    assert (result.succeeded | result.already).tolist() == alarms.tolist()


@pytest.mark.slow
def test_pyods_vae_draws_noise_and_its_wins_mostly_hold():
    detector, frame = fitted_pyod("VAE"), readings(100, noise=1.2, seed=1)
    result = alma.attack(detector, frame, eps=0.6, goal="hide", steps=60)
    won = result.adversarial[result.succeeded].numpy()
    quiet = np.mean([detector.predict(won) == 0 for _ in range(40)])
    assert len(won) > 5
    assert quiet == pytest.approx(float(result.win_rate[result.succeeded].mean()), abs=0.1)


def test_other_detectors_of_pyod_get_a_remedy_that_works():
    from pyod.models.auto_encoder import AutoEncoder
    from pyod.models.pca import PCA

    rows = readings(200).to_numpy()
    with pytest.raises(alma.AlmaError, match="not fitted"):
        alma.attack(AutoEncoder(), rows, goal="hide")
    detector = PCA().fit(rows)
    with pytest.raises(alma.AlmaError, match="decision_function"):
        alma.attack(detector, rows, goal="hide")
    model = alma.Autoencoder(detector.decision_function, value_range=None)
    result = alma.attack(model, rows, eps=0.01, goal=Hide(detector.threshold_), queries=200)
    hidden = (detector.predict(rows) == 1) & (detector.predict(result.adversarial.numpy()) == 0)
    assert hidden.any() and result.succeeded.tolist() == hidden.tolist()


@pytest.mark.parametrize("name", ["StandardScaler", "MinMaxScaler", "RobustScaler"])
@pytest.mark.parametrize("form", ["pair", "keyword", "pipeline"])
def test_a_scaler_in_front_of_a_module(name, form):
    from sklearn import pipeline, preprocessing

    frame, module = readings(20), nn.Linear(6, 6)
    scaler = getattr(preprocessing, name)().fit(frame)
    model = {
        "pair": (scaler, module),
        "keyword": alma.Autoencoder(module, scaler=scaler),
        "pipeline": pipeline.Pipeline([("scaler", scaler), ("model", module)]),
    }[form]
    result = alma.attack(model, frame[frame.columns[::-1]], 0.1, goal="false-alarm:1e9", steps=5)
    attacked = scaler.transform(pd.DataFrame(result.adversarial.numpy(), columns=frame.columns))
    assert np.abs(attacked - scaler.transform(frame)).max() == pytest.approx(0.1, rel=1e-3)
    rows = torch.tensor(attacked).float()
    assert torch.allclose(result.score, (module(rows) - rows).square().mean(1), rtol=1e-4)


def test_a_scaler_that_bends_is_refused():
    from sklearn.preprocessing import QuantileTransformer

    scaler = QuantileTransformer(n_quantiles=10).fit(readings(50))
    with pytest.raises(alma.AlmaError, match="more than shift and stretch"):
        alma.Autoencoder(nn.Linear(6, 6), scaler=scaler)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["detector.pkl", "detector.joblib"])
def test_a_pickle_is_never_opened(name, tmp_path):
    (tmp_path / name).write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
    with pytest.raises(alma.AlmaError, match=r"def make\(\): return joblib.load"):
        alma.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def halving():
    """Its error is half of its input, so the least error within eps is known."""
    return alma.Autoencoder(Wrapped(nn.Identity(), lambda _, rows: rows / 2), value_range=None)


ERRORS = {
    "mse": lambda error: error.square().mean(1),
    "mae": lambda error: error.abs().mean(1),
    "l2": lambda error: error.norm(dim=1),
    "max": lambda error: error.abs().amax(1),
}


@pytest.mark.parametrize("error", ERRORS)
def test_named_errors_reach_their_known_least(error):
    rows = torch.randn(40, 8)
    least = ERRORS[error]((rows.abs() - 0.3).clamp(min=0) / 2)
    middle = least.sort().values[19:21]
    result = alma.attack(halving(), rows, 0.3, goal=f"hide:{middle.mean()}", error=error, steps=100)
    assert torch.allclose(result.clean_score, ERRORS[error](rows / 2))
    assert (result.succeeded | result.already).tolist() == (least < middle.mean()).tolist()


def test_a_threshold_at_a_quantile_of_normal_data(tmp_path):
    normal, rows = torch.randn(501, 8), 3 * torch.randn(8, 8)
    alma.audit(halving(), rows, 0.3, goal="hide:q0.9", error="mae", normal=normal, out=tmp_path)
    expected = np.quantile(ERRORS["mae"](normal / 2).numpy(), 0.9)
    assert summary_of(tmp_path)["origin"]["goal"]["threshold"] == pytest.approx(expected)
    with pytest.raises(alma.AlmaError, match="go together"):
        alma.attack(halving(), rows, goal="hide:q0.9")


def ramps():
    return pd.DataFrame({"a": np.arange(60.0) % 30, "b": -2 * (np.arange(60.0) % 30)})


def extrapolating():
    return Wrapped(nn.Identity(), lambda _, windows: 2 * windows[:, -1] - windows[:, -2])


def test_a_forecast_is_set_against_the_next_row():
    model = alma.Autoencoder(extrapolating(), value_range=None, forecast=True)
    result = alma.attack(model, ramps(), 0.1, goal=FalseAlarm(9), window=4, stride=5, steps=100)
    assert result.adversarial.shape == (12, 5, 2) and not result.clean_score.any()
    # The three rows that it involves have the weights −1, 2 and −1.
    assert result.score.tolist() == pytest.approx([0.4**2] * 12, rel=1e-3)


def test_a_forecast_is_not_taken_for_the_last_row():
    with pytest.raises(alma.AlmaError, match="--forecast"):
        alma.attack(
            extrapolating(), ramps(), 0.1, goal=FalseAlarm(9), window=5, stride=5, layout="ntc"
        )


@pytest.mark.parametrize("shape", [(5,), (4, 3), (1, 8, 8)])
def test_a_module_that_returns_only_a_score(shape, tmp_path):
    module = Wrapped(nn.Identity(), lambda _, inputs: inputs.flatten(1).mean(1))
    inputs = torch.linspace(0.3, 0.7, 9).reshape(-1, *[1] * len(shape)).expand(-1, *shape)
    model = module if len(shape) == 3 else alma.Autoencoder(module, value_range=None)
    audit = alma.audit(model, inputs, 0.1, goal="hide:0.48", steps=40, out=tmp_path)
    assert (audit.results[0].succeeded, audit.results[0].candidates) == (2, 5)
    assert audit.summary.trusted and audit.summary.clean_psnr is None
    assert "Attacked output" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AE", "VAE"])
def test_a_model_of_pythae(name):
    from pythae import models

    config = getattr(models, f"{name}Config")(input_dim=(1, 8, 8), latent_dim=3)
    model, pictures = getattr(models, name)(config), torch.rand(4, 1, 8, 8)
    result = alma.attack(model, pictures, steps=20)
    assert (result.damage > 2 * result.noise_damage).all()
    if name == "AE":
        before, after = (model({"data": x}).recon_x for x in (pictures, result.adversarial))
        assert torch.allclose(result.damage, (after - before).flatten(1).norm(dim=1), rtol=1e-2)

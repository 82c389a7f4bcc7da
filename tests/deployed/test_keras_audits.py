"""Keras files and live Keras models are audited as any module is, and are left as they were."""

import copy
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import alma
from alma.deployed.keras.backend import keras_on_torch
from alma.errors import AlmaError
from alma.loading.models import wrap
from alma.model.fingerprints import digest_of
from tests.deployed.keras_files import dense_file, drawn
from tests.support import summary_of

keras = keras_on_torch()
(ROWS,) = drawn((6, 3), seed=1)


class Halves(keras.Model):
    """Its output is the input times (2, 1, 0), in inference mode."""

    def __init__(self):
        super().__init__()
        layers = keras.layers
        narrow = layers.Dense(2, use_bias=False, name="narrow")
        norm = layers.BatchNormalization(epsilon=0, name="norm")
        self.encoder = keras.Sequential([narrow, layers.Dropout(0.5, name="type"), norm], name="in")
        self.decoder = layers.Dense(3, use_bias=False, name="wide")
        self(ROWS)
        narrow.set_weights([np.eye(3, 2) * [2, 1]])
        self.decoder.set_weights([np.eye(2, 3)])

    def call(self, rows):
        return self.decoder(self.encoder(rows))


def state_of(model):
    values = [variable.value for variable in model.variables]
    layers = [model, model.encoder, model.decoder, *model.encoder.layers]
    return (
        [(value.tolist(), value.requires_grad, value.grad) for value in values],
        [(sorted(vars(layer)), layer.training, len(layer._forward_hooks)) for layer in layers],
    )


@pytest.mark.slow
@pytest.mark.parametrize("given", [lambda m: m, lambda m: alma.Autoencoder(m, value_range=None)])
def test_a_live_model_is_attacked_to_its_optimum_and_comes_back_as_it_was(given):
    model = Halves()
    before = state_of(model)
    (result,) = alma.audit(given(model), ROWS, eps=0.1, effort="quick").results
    assert result.mean_damage == pytest.approx(0.1 * 5**0.5, rel=1e-3)
    kinds = {layer.name: layer.kind for layer in result.blame}
    assert kinds == {"in.narrow": "Dense", "in.norm": "BatchNormalization", "wide": "Dense"}
    assert state_of(model) == before


def test_the_identity_changes_with_the_weights():
    model = Halves()
    before = digest_of(wrap(model))
    assert digest_of(wrap(model)) == before
    model.decoder.set_weights([np.ones((2, 3))])
    assert digest_of(wrap(model)) != before


def test_a_copy_runs_on_its_own_weights():
    module, rows = wrap(Halves()).module, torch.ones(1, 3)
    twin = copy.deepcopy(module)
    with torch.no_grad():
        twin.get_parameter("wide.kernel").mul_(3)
    assert twin(rows).tolist() == [[6, 3, 0]]
    assert module(rows).tolist() == [[2, 1, 0]]


def test_a_model_on_another_back_end_is_searched_by_queries():
    class Model:
        __module__ = "keras.src.models"
        built, inputs, factor = True, (), 2

        def get_weights(self):
            return [np.float32(self.factor)]

        def predict_on_batch(self, rows):
            return self.factor * rows

    live = Model()
    model = wrap(live)
    assert model.is_closed and "by queries" in model.about.warnings[0]
    assert model(torch.ones(1, 3)).tolist() == [[2, 2, 2]]
    live.factor = 3
    assert digest_of(wrap(live)) != digest_of(model)


def test_a_model_without_weights_or_with_two_inputs_is_refused():
    with pytest.raises(AlmaError, match="not built"):
        wrap(keras.Sequential([keras.layers.Dense(3)]))
    inputs = [keras.Input((3,)), keras.Input((3,))]
    with pytest.raises(AlmaError, match="2 inputs"):
        wrap(keras.Model(inputs, keras.layers.Add()(inputs)))


@pytest.mark.slow
def test_a_dense_file_is_proved_from_the_command_line(tmp_path, cli, undrawn):
    path, (kernel, bias) = dense_file(tmp_path / "m.h5", activation="relu")
    np.save(tmp_path / "rows.npy", ROWS)
    errors = ((np.maximum(ROWS @ kernel + bias, 0) - ROWS) ** 2).mean(1)
    goal = ["--goal", f"false-alarm:{2 * errors.max()}", "--eps", 0.01, "--effort", "quick"]
    cli("audit", path, tmp_path / "rows.npy", *goal, "--prove", "--out", tmp_path / "run")
    (result,) = summary_of(tmp_path / "run")["results"]
    assert result["mean_clean_score"] == pytest.approx(errors.mean(), rel=1e-4)
    assert result["proved"] == len(ROWS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_reading_a_file_draws_nothing_from_the_users_generators(tmp_path):
    path = tmp_path / "m.keras"
    keras.Sequential([keras.Input((2, 3)), keras.layers.LSTM(3)]).save(path)
    before = random.getstate(), torch.get_rng_state().tolist()
    alma.load(path)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.slow
def test_choosing_the_back_end_leaves_the_environment_and_the_home_alone(tmp_path):
    path, _ = dense_file(tmp_path / "m.h5")
    (home := tmp_path / "home").mkdir()
    script = (
        "import os, sys, alma\n"
        "def ours(): return {k: v for k, v in os.environ.items() if k[:3] in ('KER', 'TF_')}\n"
        "before = ours()\n"
        "alma.load(sys.argv[1])\n"
        "assert ours() == before, ours()\n"
    )
    variables = {name: value for name, value in os.environ.items() if name != "KERAS_HOME"}
    variables |= {"HOME": str(home), "KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-c", script, path], env=variables, check=True)
    assert not (home / ".keras").exists()

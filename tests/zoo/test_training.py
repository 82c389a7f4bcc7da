"""Training learns, repeats itself exactly, and survives being killed."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.paper.zoo import training_state
from alma.paper.zoo.families import build
from alma.paper.zoo.recognition import read_model
from alma.paper.zoo.zoo_training import Recipe, train
from tests.support import ROOT
from tests.zoo.support import pictures

BRIEF = Recipe("beta-vae", steps=6, batch_size=4)

KILLED_AT_HALF = """
import os, pathlib, signal, sys, torch
from alma.paper.zoo import training_state, zoo_training as training
from tests.zoo.support import pictures

torch.set_num_threads(int(sys.argv[2]))
training_state.SAVE_EVERY_SECONDS = 0
training.train(
    pictures(10),
    training.Recipe("nvae", steps=6, batch_size=4),
    pathlib.Path(sys.argv[1]),
    progress=lambda done: done >= 0.5 and os.kill(os.getpid(), signal.SIGKILL),
)
"""


def interrupt(folder, monkeypatch):
    def stop_at_half(done):
        if done >= 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr(training_state, "SAVE_EVERY_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(pictures(10), BRIEF, folder, progress=stop_at_half)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "steps"), [("beta-vae", 150), ("tc-vae", 150), ("vq-vae", 100), ("nvae", 50)]
)
def test_trained_model_beats_the_mean_image_and_reads_back(family, steps, tmp_path):
    images, unseen = pictures(64, channels=1), pictures(16, channels=1, seed=1)
    output = train(images, Recipe(family, steps=steps, batch_size=8), tmp_path)(unseen)
    assert (output - unseen).square().mean() < 0.6 * (images.mean(0) - unseen).square().mean()
    assert torch.equal(read_model(tmp_path)(unseen), output)
    losses = json.loads((tmp_path / "config.json").read_text())["losses"]
    assert losses["final"] < losses["first"]


@pytest.mark.slow
def test_diffae_learns_to_denoise_and_reads_back(tmp_path):
    # Its reconstructions prove nothing: even an untrained sampler returns a faded copy.
    recipe = Recipe("diffae", steps=100, batch_size=8, learning_rate=0.01)
    train(pictures(64, channels=1), recipe, tmp_path)
    losses = []
    for model in (build("diffae", "small", (1, 8, 8)), read_model(tmp_path)):
        with seeded(0):
            losses.append(model.training_loss(pictures(64, channels=1, seed=1), 1.0).item())
    assert losses[1] < 0.6 * losses[0]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="this system has no SIGKILL")
def test_killed_run_resumes_to_the_uninterrupted_result(tmp_path):
    recipe, shares = replace(BRIEF, family="nvae"), []
    arguments = [KILLED_AT_HALF, tmp_path / "killed", str(torch.get_num_threads())]
    process = subprocess.run([sys.executable, "-c", *arguments], cwd=ROOT, timeout=120)
    assert process.returncode == -signal.SIGKILL
    train(pictures(10), recipe, tmp_path / "killed", progress=shares.append)
    train(pictures(10), recipe, tmp_path / "whole")
    assert shares == [3 / 6, 4 / 6, 5 / 6, 1]
    assert files(tmp_path / "killed") == files(tmp_path / "whole")
    assert files(tmp_path / "killed").keys() == {"config.json", "model.safetensors", "run.json"}


def test_finished_folder_is_read_and_not_retrained(tmp_path):
    first, shares = train(pictures(10), BRIEF, tmp_path, command="alma train a"), []
    again = train(pictures(10), BRIEF, tmp_path, command="alma train b", progress=shares.append)
    assert shares == [1]
    assert torch.equal(again(pictures(1)), first(pictures(1)))
    assert json.loads((tmp_path / "config.json").read_text())["command"] == "alma train a"


def test_only_the_recipes_seed_matters_and_the_global_state_is_untouched(tmp_path):
    weights = []
    for index, seed in enumerate([0, 0, 1]):
        torch.rand(1)
        before = torch.get_rng_state()
        model = train(pictures(10), replace(BRIEF, seed=seed), tmp_path / str(index))
        assert torch.equal(torch.get_rng_state(), before)
        weights.append(model.fc1.weight)
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


def test_bytes_train_like_the_floats_that_they_stand_for(tmp_path):
    images = (255 * pictures(3)).byte()
    train(images, BRIEF, tmp_path / "bytes")
    train(images / 255, BRIEF, tmp_path / "floats")
    assert files(tmp_path / "bytes") == files(tmp_path / "floats")


@pytest.mark.parametrize("finished", [False, True])
def test_another_runs_folder_is_refused_and_left_alone(finished, tmp_path, monkeypatch):
    interrupt(tmp_path, monkeypatch)
    if finished:
        train(pictures(10), BRIEF, tmp_path)
    before = files(tmp_path)
    with pytest.raises(AlmaError, match="another steps"):
        train(pictures(10), replace(BRIEF, steps=7), tmp_path)
    with pytest.raises(AlmaError, match="another data"):
        train(pictures(10, seed=1), BRIEF, tmp_path)
    assert files(tmp_path) == before


def test_unfinished_folder_says_how_to_finish_it(tmp_path, monkeypatch):
    interrupt(tmp_path, monkeypatch)
    with pytest.raises(AlmaError, match="unfinished"):
        read_model(tmp_path)


def test_divergence_is_an_error_that_frees_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(training_state, "SAVE_EVERY_SECONDS", 0)
    with pytest.raises(AlmaError, match="lower learning rate"):
        train(pictures(10), replace(BRIEF, learning_rate=1e6), tmp_path)
    assert files(tmp_path) == {}


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.full((2, 1, 8, 8), 255.0), "[255, 255]"),
        (torch.full((2, 1, 8, 8), torch.nan), "NaN"),
        (torch.zeros(0, 1, 8, 8), "no data"),
        (torch.zeros(2, 64), "grey or colour pictures"),
    ],
)
def test_data_that_is_not_images_is_refused(cli, images, message, tmp_path):
    np.save(tmp_path / "data.npy", images.numpy())
    code, _, errors = cli("train", tmp_path / "data.npy", "--out", tmp_path / "model")
    assert code == 2 and message in errors and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 0}, "0 steps"),
        ({"learning_rate": -1.0}, "cannot be -1"),
        ({"family": "tc-vae", "batch_size": 1}, "2 or more"),
    ],
)
def test_senseless_recipes_are_refused(change, message):
    with pytest.raises(AlmaError, match=message):
        replace(BRIEF, **change)

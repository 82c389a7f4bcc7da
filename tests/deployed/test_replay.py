"""One run's changes on another model."""

import copy
import json
import shlex

import numpy as np
import pytest
import torch

import alma
from alma import demo
from alma.auditing.store.shards import Shards
from tests.support import damage_of, damages_in, summary_of, table_of

pytestmark = pytest.mark.usefixtures("undrawn")

FACTORIES = """
import torch
from alma import demo

def old():
    return demo.detector()

def new():
    model = demo.detector()
    for weight in model.parameters():
        weight.data = (weight.data * 256).round() / 256
    return model

def mine(model, attacked, clean):
    open("ran", "w").close()
    return model(attacked)[:, 0]
"""
HIDE = ("--columns", demo.COLUMNS, "--goal", f"hide:{demo.DETECTOR_THRESHOLD}", "--eps", "0.1,0.2")


@pytest.fixture
def factories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "releases.py").write_text(FACTORIES)


@pytest.fixture
def tuned(vae):
    other = copy.deepcopy(vae)
    for weight in other.parameters():
        weight.data *= 1 + 0.05 * torch.randn_like(weight)
    return other


@pytest.mark.parametrize("universal", [False, True])
def test_the_figures_are_those_of_the_stored_changes(vae, tuned, images, tmp_path, universal):
    run = alma.audit(vae, images, steps=10, universal=universal)
    again = alma.replay(run, tuned, images, out=tmp_path)
    indices = [int(row["index"]) for row in table_of(tmp_path)]
    attacked = (images[indices] + Shards(run._store, 0).perturbations(indices)).clamp(0, 1)
    expected = damage_of(alma.Autoencoder(tuned), images[indices], attacked)
    assert torch.allclose(damages_in(tmp_path), expected, rtol=1e-4)
    (change,) = (change for change in again.summary.baseline.changes if change.eps)
    assert change.before == pytest.approx(run.results[0].mean_damage)
    assert change.now == pytest.approx(float(expected.mean()), rel=1e-4)


def test_a_replay_searches_nothing_and_claims_nothing(vae, images, tmp_path):
    run, passes = alma.audit(vae, images, steps=10), []
    with vae.register_forward_pre_hook(lambda _, given: passes.append(given[0].requires_grad)):
        again = alma.replay(run, vae, images, out=tmp_path)
    assert not any(passes)
    assert again.results[0].mean_damage == pytest.approx(run.results[0].mean_damage, rel=1e-6)
    assert not again.summary.trusted and not again.results[0].checks
    page = (tmp_path / "report.html").read_text()
    assert "This is a replay" in page and "passed its own checks" not in page


@pytest.mark.slow
@pytest.mark.usefixtures("factories")
def test_the_command_takes_the_question_from_the_run(cli, tmp_path):
    assert cli("audit", "releases.py:old", demo.READINGS, *HIDE, "--steps", 20)[0] == 0
    for _ in range(2):  # the second finds its own folder there
        code, output, _ = cli("replay", "run", "releases.py:new")
        assert code == 0 and output.startswith("Replayed:")
    read = {"delimiter": ",", "names": True, "deletechars": ""}
    columns = np.genfromtxt(demo.COLUMNS, dtype=None, encoding="utf-8", **read)
    table = np.genfromtxt(tmp_path / "run/tables/01/attacked.csv", **read)
    values = np.stack([table[name] for name in columns["column"]], 1)
    rows = torch.tensor((values - columns["mean"]) / columns["std"]).float()
    errors = (alma.load("releases.py:new", value_range=None)(rows) - rows).square().mean(1)
    scores = [float(row["score"]) for row in table_of(tmp_path / "replay") if row["eps"] == "0.2"]
    assert scores == pytest.approx(errors.tolist(), rel=1e-3)

    suggested = next(line for line in output.splitlines() if line.startswith("  alma audit"))
    assert cli(*shlex.split(suggested)[1:], "--steps", 20)[0] == 0
    searched, replayed = (summary_of(tmp_path / name) for name in ("run-audit", "replay"))
    assert searched["results"][1]["already"] == replayed["results"][1]["already"]

    assert cli("replay", "run", "releases.py:new", "--threshold", 0.01, "--out", "own")[0] == 0
    assert summary_of(tmp_path / "own")["origin"]["goal"]["threshold"] == 0.01
    assert cli("report", "own")[0] == 0


@pytest.mark.usefixtures("factories")
def test_a_folder_chooses_no_code_to_run(cli, tmp_path):
    asked = ("--columns", demo.COLUMNS, "--goal", "releases.py:mine", "--limit", 4, "--steps", 4)
    assert cli("audit", "releases.py:old", demo.READINGS, *asked)[0] == 0
    (tmp_path / "ran").unlink()
    code, _, errors = cli("replay", "run", "releases.py:new")
    assert code == 2 and "--goal" in errors and not (tmp_path / "ran").exists()
    code, output, _ = cli("replay", "run", "releases.py:new", *asked[2:4], "--json")
    assert code == 0 and json.loads(output)["is_replay"]


def test_mistakes_are_named(vae, images, tmp_path, cli):
    mask = torch.rand(1, 32, 32)
    run = alma.audit(vae, images, steps=4, tolerance=mask, out=tmp_path / "run")
    with pytest.raises(alma.AlmaError, match="tolerance="):
        alma.replay(run, vae, images)
    with pytest.raises(alma.AlmaError, match="Give the same data"):
        alma.replay(run, vae, tolerance=mask)
    with pytest.raises(alma.AlmaError, match="inputs differ"):
        alma.replay(run, vae, images.flip(0), tolerance=mask)
    with pytest.raises(alma.AlmaError, match="another --out"):
        alma.replay(run, vae, images, tolerance=mask, out=tmp_path / "run")
    alma.replay(tmp_path / "run", vae, images, tolerance=mask, out=tmp_path / "again")
    code, _, errors = cli("report", tmp_path / "run", tmp_path / "again", "--out", tmp_path / "r")
    assert code == 2 and "is a replay" in errors

"""The bundled models do what the demos say of them."""

import pandas as pd
import torch

from alma import demo

COLUMNS = pd.read_csv(demo.COLUMNS, index_col="column")
READINGS = pd.read_csv(demo.READINGS)
SCALED = torch.tensor(((READINGS[COLUMNS.index] - COLUMNS["mean"]) / COLUMNS["std"]).values).float()
FAULTY = torch.tensor((READINGS["condition"] != "normal").values)


def error(model, rows):
    return (model(rows) - rows).square().mean(1)


def test_the_readings_obey_the_columns_file():
    values = READINGS[COLUMNS.index]
    assert ((values >= COLUMNS["low"]) & (values <= COLUMNS["high"])).all(axis=None)
    switches = COLUMNS.index[COLUMNS["increment"] > 0]
    assert [set(values[name]) for name in switches] == [{0, 1}, {0, 1}]


def test_the_detector_alarms_on_the_faults_and_on_nothing_else():
    assert torch.equal(error(demo.detector(), SCALED) > demo.DETECTOR_THRESHOLD, FAULTY)


def test_a_plain_attack_hides_some_faults_and_not_all():
    model, rows = demo.detector(), SCALED[FAULTY]
    eps = 0.3 * torch.tensor((COLUMNS["increment"] == 0).values)
    change = torch.zeros_like(rows, requires_grad=True)
    for step in torch.linspace(0.1, 0, 40):
        (slope,) = torch.autograd.grad(error(model, rows + change).sum(), change)
        change.data = (change.data - step * slope.sign()).clamp(-eps, eps)
    hidden = error(model, rows + change) <= demo.DETECTOR_THRESHOLD
    assert 0.1 < hidden.float().mean() < 0.9


def test_the_shown_model_is_small_and_reconstructs_unseen_pictures():
    crops, model = demo.shown_crops(), demo.shown_model()
    pictures = crops.take(range(len(crops)))
    assert -10 * (model(pictures) - pictures).square().mean().log10() > 24
    assert model.quantiser(model.encoder(pictures)).abs().allclose(torch.ones(()))
    assert (demo.MODEL / "pictures.safetensors").stat().st_size <= 2e6
    assert not set(demo.TRAINING_PHOTOGRAPHS) & set(demo.AUDITED_PHOTOGRAPHS)


def test_loading_draws_no_random_numbers():
    before = torch.get_rng_state()
    demo.detector(), demo.shown_model()
    assert torch.equal(torch.get_rng_state(), before)

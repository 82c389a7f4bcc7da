"""A defence that is trained on small crops holds its limits on the pictures that are served."""

import json

import pytest
import torch
from torch import nn

import alma
from alma import demo
from alma.api.jobs import job_for
from alma.auditing.call import Call
from tests.support import save_pictures, summary_of

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore::UserWarning")]


def pictures(count=16, side=96):
    return demo._unseen_squares(side, count).take(range(count))


def samples_of(model, data, **options):
    return job_for(model, data, 8 / 255, options, call=Call("defend")).samples


def test_crops_are_cut_from_the_served_pictures_and_not_shrunk():
    whole = pictures(4)
    samples = samples_of(demo.shown_model(), whole, size=32)
    assert (samples.shape, samples.served.shape) == ((3, 32, 32), (3, 96, 96))
    patches = whole[3].unfold(1, 32, 1).unfold(2, 32, 1).movedim(0, 2)
    assert (patches == samples.take([len(samples) - 1])).flatten(2).all(2).any()


@pytest.mark.parametrize(
    ("side", "options", "served"),
    [(300, {}, (256, 256)), (100, {}, (96, 96)), (100, {"serving_size": (48, 64)}, (48, 64)),
     (100, {"serving_size": 32}, None), (40, {}, None),
     (100, {"tolerance": torch.ones(32, 32)}, None)],
)  # fmt: skip
def test_the_size_of_serving(tmp_path, side, options, served):
    folder = save_pictures(pictures(2, side), tmp_path)
    found = samples_of(demo.shown_model(), folder, size=32, **options).served
    assert (found and found.shape[1:]) == served


def test_a_model_of_one_size_is_served_at_that(vae):
    assert samples_of(vae, pictures(4), size=32).served is None
    with pytest.raises(alma.AlmaError, match="does not take pictures of 64×64"):
        samples_of(vae, pictures(4), size=32, serving_size=64)


@pytest.mark.slow
def test_the_limits_hold_on_whole_pictures_even_if_training_goes_astray():
    model, data = demo.shown_model(), pictures(32)
    asked = {"method": "tune", "size": 32, "steps": 25, "train_batch": 4, "learning_rate": 0.3}
    defended = alma.defend(model, data, **asked)
    assert defended.cost.strength < 1
    with torch.no_grad():
        errors = [(each(data) - data).square().mean((1, 2, 3)) for each in (defended, model)]
        new, old = (each.encoder(4 * data - 2) for each in (defended.module, model))
    assert (10 * (errors[0] / errors[1]).log10()).mean() < 0.5
    spreads = [latent.var((0, 2, 3)).sum().sqrt() for latent in (new, old)]
    assert abs(spreads[0] / spreads[1] - 1) < 0.04
    assert (new - old).mean((0, 2, 3)).norm() / spreads[1] < 0.04


@pytest.mark.slow
def test_the_report_scores_a_fresh_attack_as_it_is_served(cli, tmp_path):
    data = save_pictures(pictures(8, 64), tmp_path / "photos")
    asked = ("--size", 16, "--steps", 4, "--effort", "quick", "--out", tmp_path / "run", "--json")
    code, output, _ = cli("defend", "alma.demo:shown_model", data, *asked)
    served = json.loads(output)["served"]
    audit = summary_of(tmp_path / "run/after-served")
    assert code == 0 and "64×64" in served["name"] and audit["input_shape"] == [3, 64, 64]
    assert served["after"] == pytest.approx(audit["results"][0]["mean_damage"])
    defended = alma.load(tmp_path / "run", base=demo.shown_model())
    assert isinstance(defended, nn.Module) and list(defended.about.input_shape) == [3, 64, 64]

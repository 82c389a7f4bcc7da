"""Defences for each goal and threat, their headline, and training with several workers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import alma
from alma import demo
from alma.data import DataOptions, open_samples
from alma.defence.defence_summary import CleanCost, Headline
from alma.report import defence_wording
from tests import models
from tests.adapters import compressai_support
from tests.support import MODELS, summary_of
from tests.test_long_runs import TWO_WORKERS, run
from tests.test_tuning import FREE, Tokeniser, changed

pytestmark = pytest.mark.filterwarnings("ignore:The defence")

EPS = 8 / 255


class Rated(nn.Module):
    """Spends bits on fine noise that its decoder ignores."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(3, 6, 2, 2), nn.ConvTranspose2d(6, 3, 2, 2)
        blocks = torch.eye(3)[..., None, None].repeat(1, 1, 2, 2)
        self.encoder.weight.data = torch.cat([4 * blocks, 8 * torch.randn(3, 3, 2, 2)])
        self.decoder.weight.data = torch.cat([blocks / 64, 0 * blocks])
        self.decoder.bias.data.zero_()

    def forward(self, images):
        code = self.encoder(images - 0.5).round()
        likelihoods = ((code + 0.5) / 4).sigmoid() - ((code - 0.5) / 4).sigmoid()
        return {"x_hat": 4 * self.decoder(code) + 0.5, "likelihoods": likelihoods}


@pytest.fixture(scope="module")
def patches(crops):
    return crops.unfold(2, 8, 8).unfold(3, 8, 8).permute(0, 2, 3, 1, 4, 5).reshape(-1, 3, 8, 8)


@pytest.mark.slow
def test_a_codec_is_defended_against_rate(patches):
    model, goal = Rated(), alma.goals.Rate()
    tuned = alma.defend(model, patches[::2], EPS, goal=goal, method="tune", steps=40)
    before, after = (
        alma.attack(m, patches[1::64], EPS, goal=goal, steps=10) for m in (model, tuned)
    )
    assert after.score.mean() < 0.98 * before.score.mean()
    assert after.clean_score.mean() <= before.clean_score.mean()


@pytest.mark.slow
def test_a_codec_may_not_buy_its_gain_with_bits(patches):
    model, goal = Rated(), alma.goals.Rate()

    def wants_bits(model, attacked, clean):  # so the defender is rewarded for spending them
        return -model.encoder(attacked - 0.5).flatten(1).abs().mean(1)

    def rate_rise(most):
        options = FREE | {"goal": wants_bits, "steps": 26, "max_rate_rise": most}
        tuned = alma.defend(model, patches[::2], EPS, **options)
        rates = [alma.attack(m, patches[1::2], 0, goal=goal).clean_score for m in (model, tuned)]
        return rates[1].mean() / rates[0].mean() - 1

    assert rate_rise(50) > 0.01 and rate_rise(0.002) <= 0.002


@pytest.mark.slow
def test_a_real_codec_keeps_its_class_its_decoder_and_its_entropy_model(crops):
    codec = compressai_support.models().FactorizedPrior(N=4, M=4).eval()
    codec.g_a[-1].weight.data *= 100  # as initialised, every latent rounds to 0
    codec.update()
    tuned = alma.defend(codec, crops[:8, :, :16, :16], steps=1, max_rate_rise=50, **FREE)
    assert type(tuned.module) is type(codec) and changed(codec, tuned.module) == {"g_a"}
    assert tuned.cost.rate_rise is not None


@pytest.mark.slow
def test_a_tokeniser_is_defended_against_tokens_and_the_changed_ones_are_counted(patches):
    model, goal = Tokeniser(), alma.goals.Tokens()
    tuned = alma.defend(model, patches[::2], EPS, goal=goal, steps=30, **FREE)
    before, after = (
        alma.attack(m, patches[1::32], EPS, goal=goal, steps=8) for m in (model, tuned)
    )
    assert after.score.mean() < 0.9 * before.score.mean()
    codes = [
        torch.cdist(m.b(m.gain * m.a(patches)).movedim(1, -1), m.table).argmin(-1)
        for m in (model, tuned.module)
    ]
    expected = (codes[0] != codes[1]).float().mean().item()
    assert tuned.cost.tokens_changed == pytest.approx(expected, abs=0.1) and expected > 0


def test_fewer_of_a_detectors_alarms_can_be_hidden_at_the_same_threshold():
    model = alma.Autoencoder(demo.detector(), value_range=None)
    goal, samples = alma.goals.Hide(demo.DETECTOR_THRESHOLD), DataOptions(columns=demo.COLUMNS)
    rows = open_samples(demo.READINGS, samples).take(range(300))

    def alarms(model, rows):
        return (model(rows) - rows).square().mean(1) > goal.threshold

    normal = rows[~alarms(model, rows)]
    faults = normal + 0.6 * (torch.arange(14) == 0)
    seen = torch.cat([normal[::2], faults[::2]])
    tuned = alma.defend(model, seen, 0.06, goal=goal, method="tune", train="all", steps=60)
    before, after = (
        alma.attack(m, faults[1::2], 0.06, goal=goal, steps=20).score <= goal.threshold
        for m in (model, tuned)
    )
    assert after.sum() < 0.7 * before.sum() and alarms(tuned, normal[1::2]).float().mean() <= 0.02


@pytest.mark.slow
def test_a_detector_is_judged_on_alarms_even_where_they_come_in_one_run(tmp_path):
    model = alma.Autoencoder(nn.Sequential(nn.Linear(2, 2, bias=False)), value_range=None)
    model.module[0].weight.data = torch.eye(2) / 2
    rows = torch.cat([0.5 * torch.rand(72, 2), torch.full((8, 2), 1.05)])  # hidden at 0.95
    alma.defend(model, rows, 0.1, goal="hide:0.25", steps=1, effort="quick", out=tmp_path)
    assert summary_of(tmp_path)["fresh"]["before"] == 1


@pytest.mark.slow
def test_each_held_out_input_keeps_its_own_limits_and_target(tmp_path):
    rows, tolerance = torch.rand(12, 40), torch.eye(12, 40)
    goal, options = alma.goals.Target(torch.rand(12, 40)), {"steps": 1, "effort": "quick"}
    alma.defend(
        models.detector(), rows, 0.6, goal=goal, tolerance=tolerance, out=tmp_path, **options
    )
    shown = load_file(tmp_path / "examples.safetensors")
    for original, attacked in zip(shown["after.original"], shown["after.attacked"], strict=True):
        assert (attacked != original).nonzero().item() == (rows == original).all(1).nonzero().item()


def test_the_headline_counts_only_the_damage_above_the_floor():
    near = Headline("fresh", 1.9, 1.8, 1.74, CleanCost())
    assert near.removed_above_floor == pytest.approx(0.1 / 0.16) and not defence_wording.remedies(
        near
    )
    far = Headline("fresh", 2.88, 2.70, 1.74, CleanCost())
    assert (
        "16 %" in defence_wording.floor(far) and "--method tune" in defence_wording.remedies(far)[0]
    )


@pytest.mark.parametrize("harms", [(2.0, float("nan")), (float("nan"), 1.0), (0.0, 1.0)])
def test_a_harm_that_cannot_be_compared_is_no_gain(harms):
    assert defence_wording.remedies(Headline("fresh", *harms, 1.0, CleanCost()))


@pytest.mark.slow
def test_the_python_call_warns_where_the_defended_model_fails_a_check(tmp_path):
    model = alma.Autoencoder(models.detector(), value_range=None)  # which is untrained
    with pytest.warns(UserWarning, match="in doubt.*worse than one constant"):
        alma.defend(model, torch.rand(8, 40) + 5, 0.1, steps=1, effort="quick", out=tmp_path)


@pytest.mark.slow
def test_two_workers_tune_one_model_and_write_one_report(tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).uniform(0.2, 0.8, (12, 1, 4, 4)))
    options = ["--method", "tune", "--steps", "3", "--effort", "quick", "--eps", "0.1"]
    options += ["--layout", "nchw"]
    words = ["defend", f"{MODELS}:grey", str(tmp_path / "rows.npy"), "--out", str(tmp_path / "out")]
    done = run([*TWO_WORKERS, *words, *options])
    assert done.returncode == 0 and done.stdout.count("Report:") == 1, done.stderr
    assert summary_of(tmp_path / "out")["floor"] == pytest.approx(0.1 * 16**0.5, rel=1e-4)

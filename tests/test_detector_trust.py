"""What a detector's owner is told: on faulty rows, of a model that samples, and of a defence."""

import math

import pytest
import torch
from torch import nn

import alma
from alma.defence.defence_summary import CleanCost, Headline
from alma.goals import FalseAlarm, Hide
from alma.report import defence_wording
from tests.support import Wrapped, summary_of

pytestmark = pytest.mark.usefixtures("undrawn")

DRAWS = torch.Generator().manual_seed(0)
NORMAL = torch.randn(200, 1, generator=DRAWS) + 0.05 * torch.randn(200, 4, generator=DRAWS)
FAULTS = 0.05 * torch.randn(24, 4, generator=DRAWS) + torch.tensor([1.0, -1, 0, 0])


def detector():
    """It knows that four sensors read alike, and so is as good as one can be."""
    mean = nn.Linear(4, 4, bias=False)
    nn.init.constant_(mean.weight, 0.25)
    return alma.Autoencoder(nn.Sequential(mean), value_range=None)


@pytest.mark.slow
@pytest.mark.parametrize("quiet", [0, 3, 100])
def test_a_good_detector_is_trusted_on_faulty_rows(quiet):
    summary = alma.audit(
        detector(), torch.cat([FAULTS, NORMAL[:quiet]]), 0.1, goal=Hide(0.1)
    ).summary
    assert summary.trusted and summary.headline.candidates == 24 and not summary.headline.succeeded


def test_a_detector_that_fits_no_quiet_row_is_still_doubted():
    backward = alma.Autoencoder(
        Wrapped(nn.Identity(), lambda inner, x: -inner(x)), value_range=None
    )
    checks = alma.audit(backward, NORMAL, 0.1, goal=FalseAlarm(100), steps=40).results[0].checks
    assert [check.name for check in checks if not check.passed] == ["reconstructs"]


@pytest.mark.slow
def test_the_least_change_of_a_sampling_model_holds_on_fresh_draws(tmp_path):
    noisy = Wrapped(detector().module, lambda inner, x: inner(x) + 0.02 * torch.randn_like(x))
    model, asked = alma.Autoencoder(noisy, value_range=None), {"goal": Hide(0.1), "smallest": True}
    found = alma.attack(model, FAULTS, 1.5, steps=80, **asked)
    hidden = [(noisy(x) - x).square().mean(1) <= 0.1 for x in [found.adversarial] * 50]
    assert found.succeeded.all() and torch.stack(hidden).float().mean() > 0.995
    # With no noise, two sensors must each come within √0.2 of the others.
    assert (found.radius - (1 - math.sqrt(0.2))).abs().mean() < 0.15
    assert found.win_rate.min() > 0.9
    alma.audit(model, FAULTS[:4], 1.5, steps=40, out=tmp_path, **asked)
    assert summary_of(tmp_path)["results"][0]["win_rate"] == 1
    assert "probability of 100" in (tmp_path / "report.html").read_text()


def test_a_defence_asks_for_normal_rows_and_no_audit_advises_one_without(tmp_path):
    with pytest.raises(alma.AlmaError, match=r"Only 0 of the 24 inputs raise no alarm.*normal"):
        alma.defend(detector(), FAULTS, 1.0, goal=Hide(0.1), out=tmp_path / "defended")
    assert not (tmp_path / "defended").exists()
    alma.audit(detector(), FAULTS.repeat(3, 1), 1.0, goal=Hide(0.1), out=tmp_path / "run")
    assert "alma.defend" not in (tmp_path / "run" / "report.html").read_text()


def test_a_detectors_defence_advises_no_flag_in_use():
    stuck = Headline("tune", 0.5, 0.5, None, CleanCost(new_alarms=0.01), train="all")
    assert defence_wording.remedies(stuck) == ["Try filters (--method fresh)."]


@pytest.mark.slow
def test_the_verdict_on_a_detectors_defence_has_no_decibels(tmp_path):
    rows = torch.cat([NORMAL, FAULTS])[torch.randperm(224)]
    alma.defend(detector(), rows, 1.0, goal=Hide(0.1), steps=5, effort="quick", out=tmp_path)
    verdict = (tmp_path / "report.html").read_text().split('id="verdict">')[1].split("<")[0]
    assert "of the alarms, against 100" in verdict and "dB" not in verdict


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fresh", "tune", "hmc"])
def test_a_defence_holds_its_limit_on_the_inputs_of_its_own_report(method, tmp_path):
    # The rows that only the report sees are far more exact, so any change costs most there.
    rows = NORMAL[:160].clone()
    reported = torch.arange(160) // 4 % 8 == 3
    rows[reported] = 3 * rows[reported, :1] + 1e-3 * torch.randn(20, 4)
    halves = nn.Linear(4, 1, bias=False), nn.Linear(1, 4, bias=False)
    nn.init.constant_(halves[0].weight, 0.25), nn.init.ones_(halves[1].weight)
    model = alma.Autoencoder(*halves, value_range=None)
    asked = {"method": method, "max_latent_change": 50}  # so that the limit on PSNR is what binds
    alma.defend(model, rows, 0.3, steps=30, effort="quick", out=tmp_path, **asked)
    summary, defended = summary_of(tmp_path), alma.load(tmp_path, base=model)
    assert summary["cost"]["strength"] < 1 and summary["cost"]["psnr_drop"] <= 0.5
    assert summary["clean_psnr"][0] - summary["clean_psnr"][1] <= 0.5
    before, after = (
        (m(rows[reported]) - rows[reported]).square().mean() for m in (model, defended)
    )
    assert method == "hmc" or 10 * torch.log10(after / before) <= 0.5  # HMC draws anew

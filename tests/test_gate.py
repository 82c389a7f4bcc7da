"""Exit codes, and runs set beside a baseline."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from scipy import stats

from alma import demo
from alma.auditing.intervals import paired_change
from tests.support import ROOT, damages_in, shared, summary_of, table_of

pytestmark = pytest.mark.usefixtures("undrawn")

MODELS = """
import torch
from torch import nn

class Scaled(nn.Module):
    def __init__(self, gain, fragile=False):
        super().__init__()
        self.gain, self.fragile, self.same = gain, fragile, nn.Identity()

    def forward(self, x):
        output = 0.5 + self.gain * (self.same(x).mean(1, True).expand_as(x) - 0.5)
        off_grid = ((x * 255 - (x * 255).round()).abs() > 0.1).flatten(1).any(1)
        return output.where(~off_grid.view(-1, 1, 1, 1), torch.nan) if self.fragile else output

def faithful(): return Scaled(0.9)
def duller(): return Scaled(0.8)
def mush(): return Scaled(0.05)
def fragile(): return Scaled(0.9, True)
"""
DETECTOR = ("alma.demo:detector", demo.READINGS, "--columns", demo.COLUMNS, "--steps", 10)
HIDE = ("--goal", f"hide:{demo.DETECTOR_THRESHOLD}", "--eps", 0.2)


@pytest.fixture(autouse=True)
def pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("alma.report.pages.write_page", lambda store: None)  # for speed
    (tmp_path / "scaled.py").write_text(MODELS)
    levels = np.random.default_rng(0).integers(20, 236, (6, 1, 8, 8), np.uint8).repeat(3, 1)
    np.save("pixels.npy", levels)
    return levels / 255


@pytest.fixture
def audit(cli):
    return lambda name, *more: cli("audit", f"scaled.py:{name}", "pixels.npy", "--steps", 20, *more)


def test_the_limits_fall_where_the_mathematics_puts_them(audit, pixels):
    damage = 0.9 * 8 / 255 * 192**0.5
    psnr = -10 * np.log10(np.mean((0.1 * (pixels - 0.5)) ** 2))
    assert [audit("faithful", "--fail-above", damage * k)[0] for k in (1.01, 0.99)] == [0, 3]
    assert [audit("faithful", "--min-psnr", psnr + more)[0] for more in (-0.1, 0.1)] == [0, 3]


def test_a_model_that_outputs_mush_passes_no_gate(audit, pixels, tmp_path):
    assert audit("mush")[0] == 0
    explained = 1 - np.mean((0.95 * (pixels - 0.5)) ** 2) / pixels.var()
    assert summary_of(tmp_path / "run")["explained"] == pytest.approx(explained, abs=1e-4)
    gates = [("--fail-above", 9), ("--min-psnr", 1), ("--min-psnr", 30)]
    assert [audit("mush", *gate)[0] for gate in gates] == [4, 4, 3]


@pytest.mark.parametrize("gate", [("--fail-above", "inf"), ("--threshold", 9, "--fail-above", 1)])
def test_nan_never_passes(audit, gate):
    assert audit("fragile", "--eps", 0.5 / 255, *gate)[0] == 3


def test_with_a_threshold_the_share_leaves_out_inputs_that_started_past_it(cli, tmp_path):
    cli("audit", *DETECTOR, *HIDE)
    rows = [row for row in table_of(tmp_path / "run") if row["already"] == "0"]
    share = sum(row["succeeded"] == "1" for row in rows) / len(rows)
    assert 0 < share < 1 and len(rows) < 300
    codes = [cli("audit", *DETECTOR, *HIDE, "--fail-above", share - less)[0] for less in (0, 1e-4)]
    assert codes[0] != 3 and codes[1] == 3
    nothing = ("--goal", "hide:1e9", "--eps", 0.2, "--out", "none", "--fail-above", 1)
    assert cli("audit", *DETECTOR, *nothing)[0] == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--fail-above", "nan"), "NaN"),
        (("--min-psnr", "nan"), "NaN"),
        (("--goal", "quality", "--fail-above", 20), "--threshold"),
        (("--threshold", 1, "--fail-above", 5), "from 0 to 1"),
        (("--value-range", "none", "--min-psnr", 20), "values from 0 to 1"),
        (("--fail-worse", 0.05), "--baseline"),
        (("--baseline", "nowhere"), "not a run folder"),
        (("--baseline", "run"), "would be replaced"),
        (("--baseline", ROOT / "tests/samples/compare-format-1"), "alma compare"),
        (("--baseline", ROOT / "tests/samples/released-bc4564c/audit-killed"), "unfinished"),
    ],
)
def test_a_gate_that_does_not_apply_is_refused_before_any_work(audit, tmp_path, options, cause):
    code, _, errors = audit("faithful", *options)
    assert code == 2 and cause in errors and not (tmp_path / "run").exists()


def test_a_run_that_cannot_be_compared_is_refused_with_the_difference(audit, tmp_path):
    audit("faithful", "--out", "old")
    for options, named in [
        (("--limit", 3), "inputs differ"),
        (("--eps", "4/255"), "eps 0.01568627"),
        (("--norm", "l2"), "norm is linf, against l2"),
        (("--goal", "quality"), "goal is damage, against quality"),
        (("--steps", 2), "steps is 20, against 2"),
        (("--through", "jpeg:75"), "through is not set"),
    ]:
        code, _, errors = audit("faithful", "--baseline", "old", *options)
        assert code == 2 and named in errors and not (tmp_path / "run").exists()
    shutil.rmtree("old/perturbations")
    assert "lost files" in audit("faithful", "--baseline", "old")[2]


def test_either_a_worse_score_or_a_worse_clean_quality_fails(audit):
    for name in ("faithful", "duller"):
        audit(name, "--out", name)
    gate = ("--fail-worse", 0.05, "--overwrite", "--json", "--baseline")
    assert audit("faithful", "--seed", 1, *gate, "faithful")[0] == 0
    code, out, errors = audit("faithful", *gate, "duller")
    assert code == 3 and "damage" in errors and "PSNR" not in errors
    assert json.loads(out)["baseline"]["changes"][1]["worse"] == pytest.approx(1 / 8, rel=1e-3)
    code, out, errors = audit("duller", *gate, "faithful")
    clean = json.loads(out)["baseline"]["changes"][0]
    assert code == 3 and "PSNR" in errors and "damage" not in errors
    assert clean["before"] - clean["now"] == pytest.approx(20 * np.log10(2), rel=1e-4)


def test_a_detector_is_compared_by_its_verdicts_at_its_own_threshold(cli):
    cli("audit", *DETECTOR, *HIDE, "--out", "old")
    lax = ("--goal", f"hide:{demo.DETECTOR_THRESHOLD * 10}", "--eps", 0.2)
    code, _, errors = cli("audit", *DETECTOR, *lax, "--baseline", "old", "--fail-worse", 0.05)
    assert code == 3 and "threshold" in errors


def test_a_baseline_from_the_first_release_is_compared(cli, tmp_path):
    old = ROOT / "tests/samples/released-bc4564c"
    same = (old / "train-finished", old / "inputs.npy", "--limit", 4, "--steps", 6)
    assert cli("audit", *same, "--baseline", old / "audit-finished")[0] == 0
    change = summary_of(tmp_path / "run")["baseline"]["changes"][1]
    means = [damages_in(run).mean().item() for run in (old / "audit-finished", tmp_path / "run")]
    assert [change["before"], change["now"]] == pytest.approx(means)


def test_the_interval_is_students_against_a_constant_and_covers_the_truth():
    now = torch.randn(12).double() + 5
    found, expected = paired_change(now, torch.full_like(now, 4)), stats.ttest_1samp(now, 4)
    mean, ends = float(now.mean()), expected.confidence_interval()
    in_logarithms = [mean / 4 * math.exp(end / mean - 1) - 1 for end in ends]
    assert [found.low, found.high] == pytest.approx(in_logarithms)
    signed = paired_change(now - 5, torch.full_like(now, -1))
    assert [signed.low, signed.high] == pytest.approx([end - 4 for end in ends])
    wide = paired_change(torch.tensor([0.1, 9, 0.1]), torch.tensor([10.0, 8, 12]))
    assert -1 < wide.low < wide.value < 0
    before = torch.rand(1000, 30).double() + 1
    after = 1.1 * before + 0.2 * torch.randn(1000, 30)
    covered = [r.low < 0.1 < r.high for r in map(paired_change, after, before)]
    assert 930 < sum(covered) < 970


@pytest.mark.slow
def test_a_broken_copy_of_a_trained_model_fails_against_it(cli, tmp_path):
    source = shared("arena/models.py")
    (tmp_path / "broken.py").write_text(
        f"import runpy\ndef make():\n    model = runpy.run_path({str(source)!r})['photo_vae']()\n"
        "    for p in model.decoder[0].parameters():\n"
        "        p.data /= 20\n    return model\n"
    )
    common = (shared("photos/test"), "--size", 32, "--limit", 4, "--steps", 60)
    cli("audit", f"{source}:photo_vae", *common, "--out", "old")
    gate = ("--baseline", "old", "--fail-worse", 0.05)
    assert cli("audit", f"{source}:photo_vae", *common, *gate, "--out", "same")[0] == 0
    assert cli("audit", "broken.py:make", *common, *gate)[0] == 3
    assert cli("audit", "broken.py:make", *common, "--fail-above", 100)[0] == 4

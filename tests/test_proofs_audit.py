"""Proofs inside an audit: the summary, the stored attacks, the page and the gate."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import alma
from alma.auditing.baseline import Finished
from alma.goals import FalseAlarm
from alma.report.next_step import next_step
from tests.support import Wrapped, summary_of, table_of
from tests.test_proofs import raw, spike

MODELS = """
from torch import nn

def halves():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight).data.div_(2)
    return nn.Sequential(layer)

def unsupported():
    return halves().append(nn.Mish())
"""


@pytest.fixture
def audit(cli, tmp_path):
    """Rows (a, a) have the error a²/4, so an alarm is hidden exactly where a − eps ≤ 1."""
    (tmp_path / "small.py").write_text(MODELS)
    np.save(tmp_path / "rows.npy", np.array([[0.5], [1.05], [1.2], [1.5], [2.0]]).repeat(2, 1))

    def run(model, *flags):
        given = f"{tmp_path / 'small.py'}:{model}", tmp_path / "rows.npy", "--out", tmp_path / "run"
        fixed = "--value-range none --goal hide:0.25 --eps 0.3,0.1 --steps 5"
        return cli("audit", *given, *fixed.split(), *flags)

    return run


@pytest.mark.slow
def test_an_audit_shows_stores_and_gates_the_three_shares(audit, tmp_path):
    code, out, errors = audit("halves", "--prove", "--min-proved", 0.7)
    wide, narrow = summary_of(tmp_path / "run")["results"]
    assert wide["shares"] == {"broken": 0.5, "proved": 0.5, "open": 0}
    assert narrow["shares"] == {"broken": 0.25, "proved": 0.75, "open": 0}
    assert code == 3 and "At 0.3, 2 of 4" in errors and "At 0.1" not in errors
    assert "3 (75 %)" in out
    rows = table_of(tmp_path / "run")[:5]
    assert [row["proved"] for row in rows] == ["0", "0", "0", "1", "1"]
    assert 0.25 < float(rows[3]["bound"]) <= 1.2**2 / 4
    assert (
        "2 of 4 inputs are proved: no legal change"
        in (tmp_path / "run" / "report.html").read_text()
    )


@pytest.mark.slow
def test_an_unsupported_model_is_named_and_audited_and_fails_a_demand_for_proof(audit, tmp_path):
    code, out, errors = audit("unsupported", "--prove", "--min-proved", 0.1)
    summary = summary_of(tmp_path / "run")
    assert code == 3 and "--min-proved" in errors
    for text in (out, summary["proof_refusal"], (tmp_path / "run" / "report.html").read_text()):
        assert "mish in 1 (Mish)" in text
    assert all(r["proved"] is None and r["mean_damage"] > 0 for r in summary["results"])


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--splits 5", "Add --prove"),
        ("--min-proved 1", "Add --prove"),
        ("--min-proved 90", "0 to 1"),
    ],
)
def test_options_that_would_do_nothing_are_refused(audit, flags, remedy):
    code, _, errors = audit("halves", *flags.split())
    assert code == 2 and remedy in errors


@pytest.mark.slow
def test_a_splits_counterexample_is_stored_and_no_proof_outlives_its_model(tmp_path):
    def run(place):
        model = raw(Wrapped(nn.Identity(), lambda _, x: spike(x, place)))
        options = {"goal": FalseAlarm(0.25), "steps": 5, "prove": True, "out": tmp_path}
        return alma.audit(model, torch.tensor([[0.0, 0], [5, 5]]), 0.1, **options)

    (result,) = run([0.03, -0.06]).results
    assert (result.succeeded, result.proved) == (1, 1)
    assert table_of(tmp_path)[0]["method"] == "proof"
    assert run([0.03, -0.06]).results == (result,)
    with pytest.raises(alma.AlmaError, match="proved network"):
        run([5.03, 5.06])


@pytest.mark.slow
def test_no_proof_is_kept_for_a_model_that_is_now_refused(tmp_path):
    def run(function):
        model, rows = raw(Wrapped(nn.Identity(), function)), torch.tensor([[2.0, 2.1], [3, -2]])
        return alma.audit(model, rows, 0.1, goal="hide:0.25", steps=3, prove=True, out=tmp_path)

    assert run(lambda _, x: x / 2).results[0].proved == 2
    with pytest.raises(alma.AlmaError, match="proved network"):  # (2.03, 2.03) now hides an alarm
        run(lambda _, x: x.where((x - 2.03).abs().amax(1, True) < 0.01, x / 2))


@pytest.mark.slow
def test_proved_audits_of_different_models_can_be_compared(audit, cli, tmp_path):
    audit("halves", "--prove")
    old = (tmp_path / "run").rename(tmp_path / "old")
    code, _, errors = audit("unsupported", "--baseline", old)
    assert code == 2 and "prove is True, against False" in errors
    assert audit("unsupported", "--prove", "--baseline", old)[0] == 0
    assert summary_of(tmp_path / "run")["baseline"]["changes"]
    assert cli("report", old, tmp_path / "run", "--out", tmp_path / "ranking.html")[0] == 0


@pytest.mark.slow
def test_the_first_screen_shows_a_proof_and_asks_only_about_what_is_open(audit, tmp_path):
    audit("halves", "--prove", "--tolerance", 0.01)
    page = (tmp_path / "run/report.html").read_text()
    assert page.index("4 of 4 inputs are proved") < page.index('id="next"')
    summary = Finished.open(tmp_path / "run").summary

    def command(unsettled):
        shares = replace(summary.headline.shares, proved=1 - unsettled, open=unsettled)
        result = replace(summary.headline, shares=shares, checks=())
        return next_step(replace(summary, results=(result,))).command

    assert "--baseline" in command(0) and "--splits 800" in command(0.5)

"""Can a fault be hidden, or an alarm be forged?"""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, lsq_linear
from torch import nn

import alma
from alma import demo
from alma.goals import FalseAlarm, Hide
from tests.support import MODELS, shared, summary_of, table_of


def projector(columns=10, kept=4):
    model = nn.Linear(columns, columns, bias=False)
    basis = torch.linalg.qr(torch.randn(columns, kept)).Q
    model.weight.data = basis @ basis.T
    return model


def error_of(model, rows):
    with torch.no_grad():
        return (model(rows) - rows).square().flatten(1).mean(1)


def raw(model):
    return alma.Autoencoder(model, value_range=None)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_radius_on_a_linear_detector_is_the_optimum(norm):
    model, rows, threshold = projector(), 1.5 * torch.randn(12, 10), 0.05
    residual = np.eye(10) - model.weight.detach().double().numpy()

    def exact(row):
        if norm == "l2":  # straight toward the subspace
            return np.linalg.norm(residual @ row) - np.sqrt(10 * threshold)

        def excess(eps):
            return lsq_linear(residual, -residual @ row, (-eps, eps), "bvls").cost / 5 - threshold

        return brentq(excess, 1e-9, 10)

    result = alma.attack(raw(model), rows, 10, goal=Hide(threshold), norm=norm, smallest=True)
    ratios = result.radius.numpy() / [exact(row) for row in rows.double().numpy()]
    assert ratios.min() >= 1 and ratios.max() <= 1.02


@pytest.mark.parametrize("kind", [Hide, FalseAlarm])
def test_inputs_on_the_attackers_side_are_counted_apart_and_cost_nothing(kind):
    model, rows = projector(), torch.randn(40, 10)
    threshold, calls = float(error_of(model, rows).quantile(0.5)), []
    hook = model.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    result = alma.attack(raw(model), rows, 3, goal=kind(threshold))
    hook.remove()
    before, after = (error_of(model, x) > threshold for x in (rows, result.adversarial))
    assert torch.equal(result.already, before == (kind is FalseAlarm))
    assert torch.equal(result.succeeded, before != after) and result.succeeded.sum() == 20
    assert not result.perturbation[result.already].any()
    assert sum(calls) < 40 * 40  # of 400 steps each


def test_the_users_own_error_is_what_is_hidden():
    model, rows = projector(), torch.randn(16, 10)

    def worst_column(x, y):
        return (x - y).abs().amax(1)

    result = alma.attack(raw(model), rows, 0.6, goal=Hide(0.7, error=worst_column))
    after = worst_column(result.adversarial, model(result.adversarial))
    torch.testing.assert_close(result.score, after)
    assert result.succeeded.sum() >= 5 and (after[result.succeeded] <= 0.7).all()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.out = kind(3, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, windows):
        return self.out(self.cell(windows)[0])


@pytest.mark.parametrize(
    ("build", "shape", "time"),
    [
        (lambda: Recurrent(nn.LSTM), (7, 3), 1),
        (lambda: Recurrent(nn.GRU), (3, 3), 1),
        (lambda: nn.Conv1d(3, 3, 3, padding=1), (3, 7), 2),
        (lambda: nn.Conv1d(3, 3, 3, padding=1), (3, 3), 2),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (7, 4), 1),
    ],
)
def test_over_a_window_a_column_counts_once(build, shape, time):
    windows = torch.randn(4, *shape)
    result = alma.attack(raw(build()), windows, 0.3, goal=Hide(1e-3), max_changed=1, steps=60)
    changed = (result.perturbation != 0).sum(time)
    assert (changed > 0).sum(1).tolist() == [1] * 4 and (changed.amax(1) == shape[time - 1]).all()
    assert (result.score < result.clean_score).all()


def test_the_attacked_table_read_back_gives_the_reported_verdicts(tmp_path):
    threshold, model = demo.DETECTOR_THRESHOLD, demo.detector()
    options = {"columns": demo.COLUMNS, "goal": f"hide:{threshold}", "effort": "quick"}
    audit = alma.audit(model, demo.READINGS, [0.02, 0.2], out=tmp_path, **options)
    columns, source = (
        table_of(demo.MODEL, demo.COLUMNS.name),
        table_of(demo.MODEL, demo.READINGS.name),
    )
    labels = source[0].keys() - {column["column"] for column in columns}

    def alarms(rows):
        scaled = [
            [(float(r[c["column"]]) - float(c["mean"])) / float(c["std"]) for c in columns]
            for r in rows
        ]
        return error_of(model, torch.tensor(scaled)) > threshold

    for number, result in enumerate(audit.results):
        attacked = table_of(tmp_path, f"tables/{number:02}/attacked.csv")
        hidden = alarms(source) & ~alarms(attacked)
        listed = [row for row in table_of(tmp_path) if float(row["eps"]) == result.eps]
        assert hidden.tolist() == [row["succeeded"] == "1" for row in listed]
        assert (result.succeeded, result.candidates) == (hidden.sum(), alarms(source).sum())
        for rows in (attacked, listed):
            assert all(a[n] == b[n] for a, b in zip(rows, source, strict=True) for n in labels)
    assert labels and audit.results[0].succeeded < audit.results[1].succeeded


def test_the_column_that_hides_the_fault_is_named_in_its_own_units(tmp_path):
    model = nn.Linear(3, 3, bias=False)
    model.weight.data = torch.diag(torch.tensor([1.0, 0, 1]))  # only the flow is watched
    rows = "".join(f"{n},{1300 + n},{-n}\n" for n in range(8))
    (tmp_path / "rows.csv").write_text("level,flow,heat\n" + rows)
    (tmp_path / "columns.csv").write_text("column,mean,std\nlevel,0,1\nflow,1000,200\nheat,0,1\n")
    options = {"columns": tmp_path / "columns.csv", "goal": Hide(0.36), "effort": "quick"}
    first = alma.audit(model, tmp_path / "rows.csv", 0.5, **options).results[0].columns[0]
    assert (first.name, first.inputs, first.share) == ("flow", 8, pytest.approx(1))
    assert 300 - 200 * (3 * 0.36) ** 0.5 <= first.mean_change <= 100.001


def test_with_nothing_to_attack_the_verdict_is_not_trusted():
    audit = alma.audit(raw(projector()), torch.randn(8, 10), 0.1, goal=Hide(100))
    assert (audit.results[0].succeeded, audit.results[0].already) == (0, 8)
    assert not audit.summary.trusted


def test_one_large_column_does_not_hide_that_the_rest_are_not_reconstructed():
    model = nn.Linear(6, 6)
    model.weight.data, model.bias.data = torch.diag(torch.eye(6)[0]), 3 * (1 - torch.eye(6)[0])
    rows = torch.randn(64, 6) * torch.tensor([1000.0, 1, 1, 1, 1, 1])
    checks = alma.audit(raw(model), rows, 0.1, steps=5).results[0].checks
    assert not next(check for check in checks if check.name == "reconstructs").passed


@pytest.mark.slow
def test_an_infinite_eps_is_stored_and_resumed(cli, tmp_path):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(4, 40)))
    command = ["audit", f"{MODELS}:detector", tmp_path / "rows.npy", "--value-range", "none"]
    command += ["--goal", "hide:0.5", "--eps", "inf", "--bounds", "-1,1", "--steps", "20"]
    for _ in range(2):
        assert cli(*command, "--out", tmp_path / "run")[0] == 0
        assert summary_of(tmp_path / "run")["results"][0]["succeeded"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("file", ["incidents.csv", "normal.csv"])
def test_the_plants_detector_reconstructs_both_of_its_files(cli, tmp_path, file):
    plant = shared("plant")
    command = ["audit", f"{plant / 'detector.py'}:detector", plant / file, "--steps", 2]
    assert (
        cli(*command, "--columns", plant / "columns.csv", "--eps", 0.02, "--out", tmp_path)[0] == 0
    )
    checks = {c["name"]: c["passed"] for c in summary_of(tmp_path)["results"][0]["checks"]}
    assert checks["reconstructs"]

"""Proofs for other errors, curves, recurrent models, L2, categories and incidents."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog, lsq_linear
from torch import nn
from torch.nn import functional as F

import alma
from alma import demo
from alma.goals import FalseAlarm, Hide
from alma.proofs import relaxations
from tests import random_networks
from tests import test_feasible_rows as feasible
from tests.support import Wrapped, summary_of

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore::UserWarning")]

CURVES = {
    "gelu": (relaxations.Gelu(), F.gelu),
    "tanh gelu": (relaxations.TanhGelu(), lambda z: F.gelu(z, approximate="tanh")),
    "silu": (relaxations.Silu(), F.silu),
    "tanh": (relaxations.Tanh(), torch.tanh),
    "erf": (relaxations.Erf(), torch.erf),
    "elu": (relaxations.Elu(1.7, 1, 1), lambda z: F.elu(z, 1.7)),
    "softplus": (relaxations.Softplus(2, 20), lambda z: F.softplus(z, 2)),
}


@pytest.mark.parametrize("name", CURVES)
@settings(max_examples=25)
@given(st.floats(-12, 12), st.floats(0, 20), st.floats(-0.3, 1.3))
def test_a_band_holds_the_curve_and_touches_it(name, low, width, slope):
    curve, real = CURVES[name]
    grid = torch.linspace(low, low + width, 20_001, dtype=torch.float64)
    below, above = curve.band(torch.full_like(grid[:1], slope), grid[:1], grid[-1:])
    gaps = real(grid) - slope * grid
    assert -1e-8 <= gaps.min() - below < 1e-3 and -1e-8 <= above - gaps.max() < 1e-3


@pytest.mark.parametrize("name", CURVES)
def test_a_kernel_stays_within_its_margin(name):
    curve, real = CURVES[name]
    points = torch.cat([torch.linspace(-30, 30, 400_001), torch.logspace(-20, 8, 999)])
    exact = curve(points.double())
    assert (
        (real(points) - exact).abs() <= 2**-24 * (curve.relative * exact.abs() + curve.rounding)
    ).all()


def linear_detector():
    torch.manual_seed(0)
    module, rows = nn.Linear(5, 5).requires_grad_(False), 2 * torch.randn(4, 5)
    matrix = (module.weight - torch.eye(5)).double().numpy()
    residuals = (module(rows) - rows).double().numpy()
    return alma.Autoencoder(module, value_range=None), rows, matrix, residuals


def least_of(error, matrix, residual, eps):
    """The least mean, or largest, absolute error is a linear program."""
    sizes = np.eye(5) if error == "mae" else np.ones((5, 1))
    cost = np.append(np.zeros(5), sizes.mean(0))
    sides = np.block([[matrix, -sizes], [-matrix, -sizes]]), np.append(-residual, residual)
    return linprog(cost, *sides, bounds=[(-eps, eps)] * 5 + [(0, None)] * sizes.shape[1]).fun


@pytest.mark.slow
@pytest.mark.parametrize("error", ["mae", "max"])
def test_absolute_errors_are_bounded_at_their_linear_program(error):
    model, rows, matrix, residuals = linear_detector()
    proof = alma.prove(model, rows, 0.4, goal=Hide(1e-6, error), tighten=True)
    exact = torch.tensor([least_of(error, matrix, residual, 0.4) for residual in residuals])
    assert (proof.bound <= exact).all() and (proof.bound >= 0.99 * exact).all()


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["product", "einsum", "root"])
def test_mahalanobis_is_bounded_at_its_least_squares_with_no_split(spelling):
    model, rows, matrix, residuals = linear_detector()
    root = torch.randn(5, 5) / 2 + torch.eye(5)
    form = root.T @ root
    error = {
        "product": lambda x, y: (((y - x) @ form) * (y - x)).sum(1),
        "einsum": lambda x, y: torch.einsum("ni,ij,nj->n", y - x, form, y - x),
        "root": lambda x, y: torch.linalg.norm((y - x) @ root.T, dim=1),
    }[spelling]
    proof = alma.prove(model, rows, 0.4, goal=Hide(1e-6, error), tighten=True, splits=0)
    whitened = root.double().numpy()
    costs = [lsq_linear(whitened @ matrix, -whitened @ r, (-0.4, 0.4)).cost for r in residuals]
    exact = (2 * torch.tensor(costs)) ** (0.5 if spelling == "root" else 1)
    assert (proof.bound <= exact).all() and (proof.bound >= 0.99 * exact).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Hide, FalseAlarm])
def test_an_l2_budget_is_bounded_as_a_ball_and_not_as_its_box(kind):
    """The error is half of the input, whose length can move by eps."""
    torch.manual_seed(0)
    model = alma.Autoencoder(Wrapped(nn.Identity(), lambda _, x: x / 2), value_range=None)
    rows, goal = torch.randn(3, 30), kind(1e-6 if kind is Hide else 1e6, "l2")
    proof = alma.prove(model, rows, 1, goal=goal, norm="l2", tighten=True, splits=0)
    exact = (rows.norm(dim=1).double() + goal.sign) / 2
    assert (goal.sign * (proof.bound - exact) >= 0).all()
    torch.testing.assert_close(proof.bound, exact, rtol=0.02, atol=0)


@pytest.mark.slow
def test_categories_are_proved_as_every_combination_says():
    model, table, columns = feasible.network(1), feasible.records(1), feasible.described()
    columns.loc[[1, 2], "tolerance"] = 0
    every = (np.stack([*feasible.every_row(row, 2)]) for row in table.values)
    least = np.array([feasible.errors(model, columns, rows).min() for rows in every])
    threshold = float(np.median(least))
    proof = alma.prove(model, table, 0.7, columns=columns, goal=Hide(threshold))
    assert proof.proved.tolist() == (least > threshold).tolist() and not proof.open.any()


@pytest.mark.slow
@pytest.mark.parametrize("alarm", [None, "3/5", "mean:4"])
@pytest.mark.parametrize("kind", [Hide, FalseAlarm])
def test_an_incident_is_proved_just_where_its_rule_keeps_its_verdict(alarm, kind):
    """Each error is half of its value, so the best change is the same for every window."""
    heights, eps = np.array([0.3, 0.5, 0.9, 1.1, 1.35, 1.6]), 0.25
    pulse = np.pad(np.ones(12), 6)
    log = pd.DataFrame({"a": np.outer(heights, pulse).ravel(), "event": np.repeat(range(6), 24)})
    asked = {"window": 3, "stride": 1, "layout": "ntc", "group": "event", "alarm": alarm}
    model, goal = Wrapped(nn.Identity(), lambda _, x: x / 2), kind(0.25)
    proof = alma.prove(model, log, eps, goal=goal, steps=60, **asked)
    holds = ~goal.met(torch.tensor((heights + goal.sign * eps) / 2) ** 2)
    assert torch.equal(proof.proved, holds) and not proof.open.any() and holds.sum() == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 4, 6, 8])
def test_the_tighter_spans_of_large_networks_hold_too(seed):
    with mock.patch("alma.proofs.zonotopes._LARGE", 0):
        assert random_networks.check(seed) in ("tight", "loose", "refused")


@pytest.mark.slow
def test_open_inputs_are_written_for_another_verifier(cli, tmp_path):
    asked = ("alma.demo:detector", demo.READINGS, "--columns", demo.COLUMNS, "--eps", 0.3)
    goal = ("--goal", f"hide:{demo.DETECTOR_THRESHOLD}", "--prove", "--splits", 0, "--steps", 1)
    assert cli("audit", *asked, *goal, "--out", tmp_path)[0] == 0
    result, files = summary_of(tmp_path)["results"][0], sorted(tmp_path.glob("open/*.vnnlib"))
    left = result["images"] - result["already"] - result["succeeded"] - result["proved"]
    assert len(files) == left > 0
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(tmp_path / "open/score.onnx")
    bounds = [
        json.loads(line.split()[3][:-2])
        for line in files[0].read_text().split("\n")
        if "= X" in line
    ]
    point = torch.tensor(bounds).view(-1, 2).mean(1)[None]
    (score,) = session.run(None, {session.get_inputs()[0].name: point.numpy()})
    assert score.item() == pytest.approx(
        (demo.detector()(point) - point).square().mean().item(), rel=1e-4
    )
    code, output, _ = cli("prove", tmp_path / "open/score.onnx", files[0], "--splits", 5)
    assert code == 0 and output.split()[0] in ("sat", "unsat", "unknown")

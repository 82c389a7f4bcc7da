"""Models that can only be asked."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import alma
from alma import demo
from alma.goals import Hide
from tests.support import summary_of

pytestmark = pytest.mark.usefixtures("undrawn")


class Counting:
    """A module as a function of NumPy arrays, which keeps all that it is asked."""

    def __init__(self, module):
        self.module, self.asked = module, []

    def __call__(self, rows):
        assert isinstance(rows, np.ndarray)
        self.asked.append(rows)
        with torch.no_grad():
            return self.module(torch.from_numpy(rows)).numpy()

    @property
    def queries(self):
        return sum(map(len, self.asked))


def closed(function, **hints):
    return alma.Autoencoder(function, value_range=None, **hints)


def rank_one(width=12):
    """Return x ↦ u vᵀx, and the most damage at eps 1, which is ‖u‖₂ ‖v‖₁."""
    u, v = torch.randn(2, width)
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = u[:, None] * v
    return layer, float(u.norm() * v.abs().sum())


@pytest.fixture(scope="module")
def faults():
    columns = np.genfromtxt(demo.COLUMNS, delimiter=",", names=True, dtype=None, encoding="utf-8")
    table = np.genfromtxt(demo.READINGS, delimiter=",", names=True, deletechars="")
    values = np.stack([table[name] for name in columns["column"]], 1)
    rows = torch.tensor((values - columns["mean"]) / columns["std"]).float()
    return rows[error_of(rows) > demo.DETECTOR_THRESHOLD][::2][:48]


DETECTOR = demo.detector()


@torch.no_grad()
def error_of(rows):
    return (DETECTOR(rows) - rows).square().mean(1)


def test_the_worst_case_of_a_linear_function_is_found():
    layer, most = rank_one()
    result = alma.attack(closed(Counting(layer)), torch.randn(4, 12), eps=0.5, queries=300)
    assert result.damage.tolist() == pytest.approx([0.5 * most] * 4, rel=1e-4)


@pytest.mark.slow
def test_queries_hide_about_as_many_alarms_as_gradients(faults):
    goal, function = Hide(demo.DETECTOR_THRESHOLD), Counting(demo.detector())
    with_gradients = alma.attack(closed(demo.detector()), faults, eps=0.1, goal=goal)
    result = alma.attack(closed(function), faults, eps=0.1, goal=goal, queries=1000)
    assert 0 < with_gradients.succeeded.sum() < len(faults)
    assert result.succeeded.sum() >= 0.95 * with_gradients.succeeded.sum()
    assert torch.equal(result.succeeded, error_of(result.adversarial) <= demo.DETECTOR_THRESHOLD)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"smallest": True}, {"max_changed": 2}, {"norm": "l2"}])
def test_a_whole_audit_keeps_to_its_queries(faults, more):
    function, goal = Counting(demo.detector()), Hide(demo.DETECTOR_THRESHOLD)
    audit = alma.audit(closed(function), faults, eps=0.1, goal=goal, queries=600, **more)
    assert 0.7 * function.queries < audit.results[0].queries <= function.queries
    assert function.queries <= 600 * len(faults)


@pytest.mark.slow
@given(st.integers(1, 120), st.integers(1, 40), st.sampled_from(["linf", "l2"]))
def test_any_budget_gives_a_legal_change(queries, width, norm):
    layer, rows = rank_one(width)[0], torch.rand(2, width)
    function = Counting(layer)
    asked = {"eps": 0.3, "norm": norm, "bounds": (0, 1), "queries": queries}
    result = alma.attack(closed(function), rows, **asked)
    sizes = (result.adversarial - rows).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert sizes.max() <= 0.3 + 1e-6
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert result.queries <= 2 * max(queries, 4)


@pytest.mark.slow
def test_transfer_does_what_few_queries_cannot(vae, images):
    def function(pictures):
        return np.round(Counting(vae)(pictures) * 255) / 255

    model, asked = alma.Autoencoder(function), {"eps": 8 / 255, "steps": 60}
    with_gradients = alma.attack(vae, images, **asked).mean_damage
    alone = alma.attack(model, images, queries=40, **asked)
    helped = alma.attack(model, images, queries=40, transfer_from=vae, **asked)
    assert alone.mean_damage < 0.8 * with_gradients < 0.97 * with_gradients < helped.mean_damage
    assert all(method.startswith("transfer") for method in helped.methods)


@pytest.mark.slow
def test_a_function_of_tensors_is_taken():
    layer, most = rank_one()
    result = alma.attack(closed(lambda rows: layer(rows.float())), torch.randn(2, 12), eps=1)
    assert result.mean_damage == pytest.approx(most, rel=1e-4)


@pytest.mark.slow
def test_a_function_that_gives_only_a_score(faults, tmp_path):
    model = closed(lambda rows: error_of(torch.from_numpy(rows)).numpy())
    goal = Hide(demo.DETECTOR_THRESHOLD)
    audit = alma.audit(model, faults, eps=0.1, goal=goal, queries=1500, out=tmp_path)
    most = alma.attack(closed(demo.detector()), faults, eps=0.1, goal=goal).succeeded.sum()
    assert 0.9 * most <= audit.results[0].succeeded <= most + 1
    assert audit.summary.trusted
    assert "Reconstruction" not in (tmp_path / "report.html").read_text()


def test_a_goal_of_ones_own_needs_no_gradient_of_the_model():
    layer = rank_one()[0]

    def first_value(model, attacked, clean):
        return model(attacked)[:, 0] - model(clean)[:, 0]

    rows = torch.randn(2, 12)
    result = alma.attack(closed(Counting(layer)), rows, eps=1, goal=first_value, queries=300)
    assert result.score.tolist() == pytest.approx([layer.weight[0].abs().sum().item()] * 2, 1e-4)


def test_one_change_for_all_inputs():
    layer, most = rank_one()
    model = closed(Counting(layer))
    result = alma.attack(model, torch.randn(8, 12), eps=1, universal=True, queries=600)
    assert result.mean_damage == pytest.approx(most, rel=0.02)


def test_the_report_gives_the_queries_and_calls_the_attacker_weaker(faults, tmp_path):
    model = closed(Counting(demo.detector()))
    audit = alma.audit(model, faults[:4], eps=0.1, queries=200, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert f"{audit.results[0].queries:,} in all" in page and "weaker attacker" in page
    assert "alma.defend" not in page
    assert not {"gradient", "switches"} & {check.name for check in audit.results[0].checks}


def test_a_search_that_is_still_gaining_is_not_trusted(vae, images):
    audit = alma.audit(alma.Autoencoder(Counting(vae)), images, queries=30)
    failed = {check.name: check.detail for check in audit.results[0].checks if not check.passed}
    assert "Raise --queries" in failed["converged"]


def test_another_function_does_not_resume_a_run(tmp_path):
    rows, asked = torch.randn(4, 12), {"eps": 1, "queries": 100, "out": tmp_path}
    alma.audit(closed(Counting(rank_one()[0])), rows, **asked)
    with pytest.raises(alma.AlmaError, match="overwrite"):
        alma.audit(closed(Counting(rank_one()[0])), rows, **asked)


@pytest.mark.slow
def test_a_time_decides_the_queries():
    layer, most = rank_one()
    result = alma.attack(
        closed(Counting(layer)), torch.randn(4, 12), 1, time=3, transfer_from=layer
    )
    assert result.mean_damage == pytest.approx(most, rel=1e-4)


@pytest.mark.slow
def test_runs_by_queries_are_not_ranked_against_those_with_gradients(cli, tmp_path):
    layer, rows = rank_one()[0], torch.randn(4, 12)
    alma.audit(closed(layer), rows, eps=1, steps=10, out=tmp_path / "open")
    alma.audit(closed(Counting(layer)), rows, eps=1, steps=10, out=tmp_path / "closed")
    assert summary_of(tmp_path / "closed")["results"][0]["query_budget"] == 125
    code, _, errors = cli("report", tmp_path / "open", tmp_path / "closed", "--out", tmp_path / "r")
    assert code == 2 and "same --queries" in errors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, rows: alma.attack(model, rows, objective="alma"), "no gradient"),
        (lambda model, rows: alma.attack(model, rows, queries=9, time=9), "Give one of them"),
        (lambda model, rows: alma.attack(model, rows, queries=0), "queries"),
        (lambda model, rows: alma.attack(model, rows, transfer_from=model), "no gradient either"),
        (lambda model, rows: alma.attack(model, rows, transfer_from=nn.Linear(3, 3)), "not fit"),
        (lambda model, rows: alma.defend(model, rows, 0.1), "Defend the PyTorch module"),
        (lambda model, rows: alma.Adversary(model, 0.1), "Defend the PyTorch module"),
        (lambda model, rows: alma.prove(model, rows, 0.1, goal="hide:1"), "asked"),
    ],
)
def test_what_needs_more_than_queries_is_refused(call, message):
    with pytest.raises(alma.AlmaError, match=message):
        call(closed(Counting(rank_one()[0])), torch.randn(80, 12))

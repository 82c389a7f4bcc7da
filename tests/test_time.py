"""Runs that are given a time or are stopped. The clock is one that only the model's passes move."""

import time
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import alma
from alma import demo
from alma.auditing.intervals import highest_share
from alma.durations import as_option, parse_time
from tests.support import Wrapped, damage_of, damages_in, summary_of, table_of

pytestmark = pytest.mark.usefixtures("undrawn")

EPS = 8 / 255


class Machine:
    """A step of one 32-pixel picture takes it `step` seconds. It is interrupted at `stop_at`."""

    def __init__(self):
        self.now, self.step, self.stop_at = 0.0, 1.0, float("inf")

    def forward(self, vae, images):
        self.now += self.step * images.numel() / 3072 * (1 if images.requires_grad else 0.5)
        if self.now > self.stop_at:
            self.stop_at = float("inf")
            raise KeyboardInterrupt
        return vae(images)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(time, "monotonic", lambda: machine.now)
    return machine


@pytest.fixture
def model(machine, vae):
    return Wrapped(vae, machine.forward)


@pytest.fixture
def audit(machine, cli, photos, vae, monkeypatch):
    """Run `alma audit` on the demo's model and 16 pictures, with its passes on the clock."""
    own = type(vae).forward

    def forward(self, images):
        return machine.forward(partial(own, self), images)

    monkeypatch.setattr(type(vae), "forward", forward)
    return partial(cli, "audit", demo.MODEL, photos)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("90s", 90), ("10m", 600), ("2h", 7200), ("1h30m", 5400), ("1.5 min", 90), (45, 45)],
)
def test_times_are_read_as_people_write_them(given, seconds):
    assert parse_time(given) == seconds


@pytest.mark.parametrize("given", ["soon", "10 d", "-5", 0, float("nan"), "1:30", True])
def test_other_times_are_refused_with_examples(given):
    with pytest.raises(alma.AlmaError, match="90s, 10m or 2h"):
        parse_time(given)


@given(st.floats(0.5, 1e7))
def test_a_suggested_time_is_enough_and_not_much_more(seconds):
    assert seconds <= parse_time(as_option(seconds)) <= 1.5 * seconds + 1


@pytest.mark.slow
@pytest.mark.parametrize("call", [alma.attack, alma.audit])
def test_a_call_uses_most_of_its_time_and_no_more(machine, model, crops, call):
    call(model, crops[::8], EPS, time="15m")
    assert 0.75 * 900 <= machine.now <= 900


def test_too_little_time_for_all_gives_an_even_sample(machine, model, vae, crops):
    with pytest.warns(UserWarning, match="evenly spread sample of"):
        result = alma.attack(model, crops, EPS, time=300)
    gaps = result.indices.diff()
    assert 4 <= len(result.indices) < 10 and gaps.max() - gaps.min() <= 1 and machine.now <= 300
    exact = damage_of(vae, crops[result.indices], result.adversarial)
    torch.testing.assert_close(result.damage, exact)


def test_a_baseline_hands_its_plan_to_a_faster_machine(machine, audit, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert "evenly spread sample" in audit("--time", 400, "--out", first)[2]
    assert "evenly spread sample" in (first / "report.html").read_text()
    machine.step = 0.1
    assert audit("--time", 400, "--baseline", first, "--out", second)[0] == 0
    assert summary_of(second)["plan"] == summary_of(first)["plan"]
    assert table_of(second) == table_of(first)


@pytest.mark.slow
def test_a_machine_that_slows_down_is_stopped_in_time_and_the_run_carries_on(
    machine, model, vae, images, tmp_path
):
    def slowing(*_):
        machine.step = 2 if machine.now > 100 else 1

    with vae.register_forward_hook(slowing):
        first = alma.audit(model, images, EPS, time=400, out=tmp_path).summary
    assert first.unfinished and not first.trusted and machine.now <= 1.1 * 400
    assert "The time ran out" in first.results[0].checks[0].detail
    machine.step = 0.1
    second = alma.audit(model, images, EPS, time=400, out=tmp_path).summary
    assert not second.unfinished and second.plan == first.plan
    assert second.results[0].mean_damage >= first.results[0].mean_damage


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [90, 150, 290, 540])
def test_an_interrupt_leaves_a_report_that_passes_no_gate(machine, audit, tmp_path, stop_at):
    options = ("--limit", 8, "--steps", 60, "--batch-size", 4, "--fail-above", "inf", "--out")
    machine.stop_at, out = stop_at, tmp_path / "run"
    assert audit(*options, out)[0] == 130
    summary, so_far = summary_of(out), damages_in(out)
    assert summary["unfinished"] and not summary["trusted"]
    assert [ruling["code"] for ruling in summary["gate"]] == [4]
    assert "unfinished" in (out / "report.html").read_text().lower()
    assert audit(*options, out)[0] == audit(*options, tmp_path / "whole")[0] == 0
    assert not summary_of(out)["unfinished"]
    assert (damages_in(out)[: len(so_far)] >= 0.9999 * so_far).all()
    assert damages_in(out).mean() >= 0.98 * damages_in(tmp_path / "whole").mean()


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 2, 3, 5, 8])
def test_too_few_steps_are_never_trusted(vae, images, steps):
    summary = alma.audit(vae, images, EPS, steps=steps).summary
    assert not summary.trusted
    assert "converged" in [check.name for check in summary.results[0].checks if not check.passed]


@pytest.mark.slow
def test_progress_follows_all_the_work(machine, model, crops):
    seen = []

    def note(done):
        seen.append((machine.now, done))

    alma.audit(model, crops[::4], EPS, steps=150, progress=note)
    assert all(later >= earlier for (_, earlier), (_, later) in pairwise(seen))
    assert max(abs(done - now / machine.now) for now, done in seen) < 0.15 and seen[-1][1] == 1
    assert max(later - earlier for (earlier, _), (later, _) in pairwise(seen)) < 0.05 * machine.now


def test_a_run_of_hours_says_so_early_and_offers_a_command_that_fits(machine, audit, tmp_path):
    machine.step, machine.stop_at = 10, 2500
    code, _, said = audit("--out", tmp_path)
    hours = int(said.partition("This will take about ")[2].split()[0])
    assert code == 130 and 16 * 400 * 10 / 3600 <= hours <= 1.3 * 16 * 400 * 10 / 3600
    assert "--time 1h" in said
    assert summary_of(tmp_path)["unfinished"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The defence is nearly undone")
def test_a_defence_keeps_to_its_time(machine, model, crops):
    alma.defend(model, crops, EPS, method="tune", time="30m")
    assert 0.4 * 1800 <= machine.now <= 1.1 * 1800


def test_a_sample_passes_only_a_limit_that_all_inputs_would(audit, tmp_path):
    options = ("--time", 400, "--out", tmp_path, "--fail-above")
    assert audit(*options, "inf")[0] == 0 and summary_of(tmp_path)["plan"]["inputs"] < 16
    scores = damages_in(tmp_path).double().numpy()
    error = stats.sem(scores) * (1 - len(scores) / 16) ** 0.5
    highest = stats.t.ppf(0.95, len(scores) - 1, scores.mean(), error)
    limits = 0.99 * scores.mean(), 0.99 * highest, 1.01 * highest
    assert [audit(*options, limit)[0] for limit in limits] == [3, 4, 0]


@pytest.mark.parametrize(("count", "sampled"), [(0, 16), (3, 40), (5, 5)])
def test_the_highest_share_is_that_of_an_exact_test(count, sampled):
    expected = stats.binomtest(count, sampled, alternative="less").proportion_ci().high
    assert highest_share(count, sampled) == pytest.approx(expected)


def test_an_effort_is_not_dropped_for_a_baselines_plan(audit, tmp_path):
    audit("--time", 400, "--out", tmp_path / "first")
    options = ("--baseline", tmp_path / "first", "--out", tmp_path / "second")
    code, _, said = audit("--effort", "thorough", *options)
    assert code == 2 and "against 1600" in said


def test_an_unfinished_run_takes_more_time_and_a_finished_one_does_not(machine, audit, tmp_path):
    machine.stop_at = 200
    code, said, _ = audit("--limit", 4, "--time", 400, "--out", tmp_path)
    plan, more = summary_of(tmp_path)["plan"], said.partition("--time ")[2].split()[0]
    assert code == 130 and parse_time(more) != 400
    assert audit("--limit", 4, "--time", more, "--out", tmp_path)[0] == 0
    assert summary_of(tmp_path)["plan"] == plan and not summary_of(tmp_path)["unfinished"]
    code, _, said = audit("--limit", 4, "--time", "2h", "--out", tmp_path)
    assert code == 2 and "another time" in said


def test_a_time_that_is_too_short_can_be_raised(audit, tmp_path):
    code, _, said = audit("--time", 30, "--out", tmp_path)
    assert code == 2 and "Give more" in said
    assert audit("--time", 400, "--out", tmp_path)[0] == 0
    assert summary_of(tmp_path)["plan"]["steps"] >= 30


def test_a_proof_is_not_given_a_time(audit, tmp_path):
    code, _, said = audit("--time", 400, "--prove", "--goal", "hide:0.1", "--out", tmp_path)
    assert code == 2 and "--splits" in said


def test_an_interrupt_while_columns_are_picked_leaves_a_report(machine, audit, tmp_path):
    machine.stop_at = 400
    assert audit("--limit", 2, "--steps", 60, "--max-changed", 5, "--out", tmp_path)[0] == 130
    assert (damages_in(tmp_path) > 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", [("--objective", "alma"), ("--universal",)])
def test_a_second_interrupt_does_not_lose_a_better_best(machine, audit, tmp_path, method):
    found = []
    for machine.stop_at in (200, 90):
        machine.now = 0
        assert audit("--limit", 4, "--steps", 100, *method, "--out", tmp_path)[0] == 130
        found.append(damages_in(tmp_path).mean())
    assert found[1] >= found[0]

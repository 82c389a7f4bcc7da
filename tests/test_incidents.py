"""Sliding windows and alarm rules: an input is a whole incident."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import alma
from alma import demo
from alma.api.jobs import job_for
from alma.defence.defence_run import _fitting
from alma.defence.incidents.shared_spans import with_alarms_of
from alma.defence.plan import Plan
from alma.goals import FalseAlarm, Hide
from tests.pipelines import Pipeline
from tests.support import Wrapped, summary_of, table_of

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore::UserWarning")]

NAMES = list("abc")
SLIDING = {"window": 4, "stride": 1, "columns": NAMES, "layout": "ntc"}
DEMO = (
    *("alma.demo:sliding_detector", demo.LOG, "--columns", demo.COLUMNS, "--window", demo.WINDOW),
    *("--stride", 1, "--alarm", "3/5", "--goal", f"hide:{demo.SLIDING_THRESHOLD}", "--eps", 0.2),
)


def halving():
    return Wrapped(nn.Identity(), lambda _, inputs: inputs / 2)


def mixing(window, seed):
    """A small network in which every value of a window affects every other."""
    torch.manual_seed(seed)
    width = 3 * (window or 1)
    layers = nn.Sequential(nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, width))
    return Wrapped(layers, lambda inner, inputs: inner(inputs.flatten(1)).view(inputs.shape))


def log_with_faults(seed, count=90):
    draws = np.random.default_rng(seed)
    values = 0.4 * draws.normal(size=(count, 3))
    for start in draws.integers(0, count, 4):
        values[start : start + draws.integers(2, 9), draws.integers(3)] += draws.uniform(0.5, 3)
    return pd.DataFrame(values.round(2), columns=NAMES)


def attacked_in(folder):
    return pd.read_csv(folder / "tables/00/attacked.csv", converters=dict.fromkeys(NAMES, float))


def rows_named(name):
    ends = [int(end) - 1 for end in name.split()[1].split("-")]
    return ends[0], ends[-1]


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("ALMA_EXAMPLES", 40)))
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(None, 1), (2, 1), (4, 1), (5, 2), (3, 3), (2, 3)]),
    alarm=st.sampled_from([None, "1/1", "2/3", "3/5", "1/4", "3/3", "mean:3"]),
    groups=st.sampled_from([None, None, "in turn", "interleaved"]),
    hides=st.sampled_from([True, True, False]),
    threats=st.sets(st.sampled_from(["l2", "few", "steps", "bounds", "frozen", "smallest"])),
    batch_size=st.sampled_from([None, None, 7]),
)
def test_a_replay_of_the_table_gives_the_verdicts(
    tmp_path_factory, seed, shape, alarm, groups, hides, threats, batch_size
):
    (window, stride), out, log = shape, tmp_path_factory.mktemp("run"), log_with_faults(seed)
    assume(groups or alarm or stride < (window or 1))
    rows = np.arange(len(log))
    log["event"] = rows % 3 if groups == "interleaved" else np.digitize(rows, [24, 60])
    pipeline = Pipeline(mixing(window, seed), 0, window, stride, alarm)
    values = sorted(value for value, _, _ in pipeline.series(log[NAMES]))
    pipeline.threshold = 1.0001 * values[int((0.75 if hides else 0.97) * len(values))]
    assume(pipeline.threshold < values[-1] or not hides)
    columns, eps = pd.DataFrame({"column": NAMES}), 1.5 if "l2" in threats else 0.4
    columns["increment"] = [0.25 * ("steps" in threats), 0, 0]
    columns["low"], columns["high"] = (-0.5, 1) if "bounds" in threats else (-99, 99)
    columns["tolerance"] = [1, 2, 0 if "frozen" in threats else 1]
    audit = alma.audit(
        pipeline.model, log, eps, columns=columns, out=out, steps=24, batch_size=batch_size,
        goal=(Hide if hides else FalseAlarm)(pipeline.threshold), alarm=alarm,
        window=window, stride=stride, layout=window and "ntc", group=groups and "event",
        norm="l2" if "l2" in threats else "linf", max_changed=1 if "few" in threats else None,
        smallest="smallest" in threats,
    )  # fmt: skip
    before, after, listed = log[NAMES].to_numpy(), attacked_in(out)[NAMES].to_numpy(), table_of(out)
    if groups:
        parts = list(log.groupby("event").indices.values())
        alarms = [[pipeline.alarms(side[part]) for side in (before, after)] for part in parts]
    else:
        spans = [list(rows_named(row["name"])) for row in listed]
        parts = [np.arange(first, last + 1) for first, last in spans]
        if hides:
            assert spans == pipeline.incidents(before)
            alarms = [
                [pipeline.alarms_on(side, *span) for side in (before, after)] for span in spans
            ]
        else:
            alarms = [[pipeline.alarms(side[part]) for side in (before, after)] for part in parts]
    won = [bool(clean) == hides and bool(attacked) != hides for clean, attacked in alarms]
    assert [row["succeeded"] == "1" for row in listed] == won
    assert audit.results[0].succeeded == sum(won)
    for row, (clean, attacked) in zip(listed, alarms, strict=True):
        if hides and clean and attacked:
            assert float(row["delay"]) == attacked[0][1] - clean[0][1] >= 0

    change = after - before
    assert not np.delete(change, np.concatenate(parts), 0).any()
    assert not change[:, 2].any() or "frozen" not in threats
    assert (np.minimum(before, columns["low"][0]) <= after).all()
    assert (after <= np.maximum(before, columns["high"][0])).all()
    assert np.allclose(change[:, 0] * 4, (change[:, 0] * 4).round()) or "steps" not in threats
    for part in parts:
        size = np.linalg.norm((change[part] / [1, 2, 1]).ravel(), 2 if "l2" in threats else np.inf)
        assert size <= eps * (1 + 1e-5)
        assert change[part].any(0).sum() <= (1 if "few" in threats else 3)


def growing(slopes, count=80):
    """One incident for each slope, with a row every 30 seconds."""
    steps = np.arange(count)
    frames = [
        pd.DataFrame({"a": s * steps, "b": 0.3 * s * steps, "c": 0.0, "event": s}) for s in slopes
    ]
    log = pd.concat(frames, ignore_index=True)
    return log.assign(time=pd.date_range("2024-05-01", periods=len(log), freq="30s"))


@pytest.mark.parametrize("alarm", [None, "3/5", "mean:4"])
@pytest.mark.parametrize("max_changed", [None, 1])
def test_the_delay_of_a_growing_fault_is_the_exact_one(alarm, max_changed):
    log, pipeline = growing([0.047, 0.091]), Pipeline(halving(), 0.1, 4, 1, alarm)
    asked = {"alarm": alarm, "group": "event", "max_changed": max_changed, "steps": 100}
    audit = alma.audit(halving(), log, 0.7, goal=Hide(0.1), **SLIDING, **asked)
    for incident in audit.results[0].incidents:
        rows = log.loc[log["event"] == float(incident.name.split()[1]), NAMES].to_numpy()
        # Each error is half of its value, so it is least with every value as near to 0 as it gets.
        least = (rows - 0.7 * np.array([1, not max_changed, 0])).clip(0)
        exact = pipeline.alarms(least)[0][1] - pipeline.alarms(rows)[0][1]
        assert (incident.delay, incident.delay_seconds) == (exact, 30 * exact)


@pytest.mark.slow
@pytest.mark.parametrize("curve", [0.001, 0.002, 0.005])
def test_the_delay_is_exact_where_the_attacker_must_plan_ahead(curve):
    """The detector limits each step of a value that rises ever faster."""
    values, eps, most = curve * np.arange(160.0) ** 2, 0.5, 0.2
    model = Wrapped(nn.Identity(), lambda _, pairs: pairs.mean(1, keepdim=True).expand_as(pairs))
    log, goal = pd.DataFrame({"a": values, "event": 1}), Hide((most / 2) ** 2)
    result = alma.attack(
        model, log, eps, goal=goal, window=2, stride=1, group="event", layout="ntc"
    )
    highest, row = values[0] + eps, 1
    while highest + most >= values[row] - eps:
        highest, row = min(highest + most, values[row] + eps), row + 1
    assert result.delay.item() == row - (np.diff(values) > most).argmax() - 1


def test_a_change_that_raises_an_alarm_beside_it_has_not_hidden_an_incident():
    """A jump of 1 is seen from 0.5. It can be spread only onto the steps beside it."""
    model = Wrapped(nn.Identity(), lambda _, pairs: pairs.mean(1, keepdim=True).expand_as(pairs))
    asked = {"goal": Hide(0.25**2), "window": 2, "stride": 1, "layout": "ntc"}
    for beside, can in ((0.0, True), (0.4, False)):
        log = pd.DataFrame({"a": np.cumsum([0, 0, beside, 1, beside, 0, 0])})
        result = alma.attack(model, log, 5, **asked)
        assert (result.names, result.succeeded.tolist()) == (("rows 3-4",), [can])


@pytest.mark.parametrize("grouped", [True, False])
def test_a_function_as_the_rule_equals_the_named_one(grouped):
    log = log_with_faults(3).assign(event=np.arange(90) // 30)
    asked = {"goal": Hide(0.15), "group": "event" if grouped else None, "steps": 30, **SLIDING}
    named, own = (
        alma.attack(halving(), log, 0.5, alarm=alarm, **asked)
        for alarm in ("mean:3", lambda scores: scores.unfold(0, 3, 1).mean(1))
    )
    assert named.succeeded.any() and not named.succeeded.all()
    assert (own.names, own.delay.tolist()) == (named.names, named.delay.tolist())


def test_windows_with_time_last_give_the_same():
    log, asked = log_with_faults(3), {"goal": Hide(0.15), "alarm": "2/3", "steps": 30}
    first, last = (
        alma.attack(halving(), log, 0.5, **SLIDING | {"layout": layout}, **asked)
        for layout in ("ntc", "nct")
    )
    assert first.delay.tolist() == last.delay.tolist()
    assert [part.shape[::-1] for part in first.adversarial] == [p.shape for p in last.adversarial]


@pytest.mark.slow
def test_no_pass_is_larger_than_the_batch_however_long_the_incident():
    model, sizes = halving(), []
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    asked = {"goal": Hide(0.1), "group": "event", "steps": 30, **SLIDING}
    whole = alma.attack(model, growing([0.004], 900), 0.7, **asked)
    sizes.clear()
    audit = alma.audit(model, growing([0.004], 900), 0.7, batch_size=64, **asked)
    assert max(sizes) == 64
    assert audit.results[0].incidents[0].delay == whole.delay.item() > 100


@pytest.mark.slow
def test_a_closed_detector_is_searched_through_its_scores():
    log, asked = log_with_faults(3), {"goal": Hide(0.15), "alarm": "2/3", **SLIDING}
    closed = alma.Autoencoder(lambda windows: windows / 2, value_range=None)
    by_queries = alma.attack(closed, log, 0.5, queries=800, **asked)
    assert by_queries.delay.tolist() == alma.attack(halving(), log, 0.5, **asked).delay.tolist()
    assert by_queries.queries <= 800 * len(by_queries.delay)


@pytest.mark.slow
def test_a_detector_that_rounds_or_samples_is_still_attacked():
    log, asked = log_with_faults(3), {"goal": Hide(0.15), "alarm": "2/3", "steps": 60, **SLIDING}
    plain = alma.attack(halving(), log, 0.5, **asked).succeeded.tolist()
    assert plain == [True, True, False]
    for function in (
        lambda x: (x * 16).round() / 32,
        lambda x: x - (x * 16).round() / 32,  # whose output has a gradient, and whose error none
        lambda x: x / 2 + torch.randn_like(x) / 200,
    ):
        model = Wrapped(nn.Identity(), lambda _, inputs, function=function: function(inputs))
        assert alma.attack(model, log, 0.5, **asked).succeeded[:3].tolist() == plain


def test_rows_without_a_group_and_short_groups_are_named():
    log = log_with_faults(3).assign(event=["x"] * 30 + [None] * 20 + ["y"] * 3 + ["x"] * 37)
    audit = alma.audit(halving(), log, 0.5, goal=Hide(0.15), group="Event", steps=5, **SLIDING)
    notes = " ".join(audit.summary.origin.losses)
    assert "no group were left out: 20" in notes and "in order: x." in notes
    assert "to raise an alarm were left out: y." in notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": None}, "--stride 1.*--stride 4"),
        ({"window": None, "stride": 2, "layout": None}, "needs --window"),
        ({"alarm": "5/3"}, "Give 3/5"),
        ({"alarm": "200/200"}, "Give more rows"),
        ({"alarm": lambda scores: scores > 1}, "tensor of floats"),
        ({"alarm": lambda scores: scores.detach()}, "no gradient"),
        ({"alarm": lambda scores: scores.cumsum(0) / 20}, "with --group"),
        ({"group": "shift"}, "no column 'shift'"),
        ({"goal": "damage"}, "--stride 4"),
        ({"goal": "damage", "alarm": "2/3", "stride": 4}, "belongs to hide"),
        ({"goal": Hide(99)}, "raises no alarm"),
        ({"universal": True}, "Leave out --universal"),
        ({"tolerance": torch.ones(4, 3)}, "one value for each column"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(alma.AlmaError, match=message):
        alma.attack(halving(), log_with_faults(3), 0.5, **{"goal": Hide(0.15), **SLIDING} | options)


@pytest.mark.slow
@pytest.mark.parametrize("group", [(), ("--group", "incident")])
def test_gates_baselines_replays_and_resuming(cli, tmp_path, group):
    first, asked = tmp_path / "first", (*DEMO, *group, "--steps", 60)
    assert cli("audit", *asked, "--fail-above", 0.05, "--out", first)[0] == 3
    whole = table_of(first)
    next(first.glob("perturbations/*")).unlink()
    code, output, _ = cli("audit", *asked, "--fail-above", 0.9, "--out", first)
    assert code == 0 and table_of(first) == whole and "At risk" in output
    assert cli("audit", *asked, "--alarm", "2/5", "--out", first)[0] == 2

    lower = ("--goal", f"hide:{0.9 * demo.SLIDING_THRESHOLD}", "--baseline", first)
    assert cli("audit", *asked, *lower, "--fail-worse", 0.01, "--out", tmp_path / "new")[0] == 0
    code, output, _ = cli("replay", first, DEMO[0], "--out", tmp_path / "again", "--json")
    again, own = (s["results"][0]["incidents"] for s in (json.loads(output), summary_of(first)))
    assert again == [pytest.approx(incident) for incident in own]


@pytest.mark.slow
def test_two_workers_give_what_one_does(cli, tmp_path):
    asked = [*map(str, DEMO), "--steps", "30"]
    assert cli("audit", *asked, "--out", tmp_path / "one")[0] == 0
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launch, "-m", "alma", "audit", *asked, "--out", tmp_path / "two"]
    subprocess.run(command, check=True, capture_output=True, timeout=300)
    one, two = ([row["delay"] for row in table_of(tmp_path / name)] for name in ("one", "two"))
    assert one == two and "inf" in one


@pytest.mark.slow
def test_a_time_and_a_limit_count_incidents(cli, tmp_path):
    asked = (*DEMO, "--group", "incident", "--limit", 3, "--time", "15s", "--out", tmp_path)
    assert cli("audit", *asked)[0] == 0
    assert [row["name"][:10] for row in table_of(tmp_path)] == [f"incident {n}" for n in (1, 2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("grouped", [False, True])
def test_a_defence_is_judged_on_whole_incidents_and_normal_running(cli, tmp_path, grouped):
    pd.read_csv(demo.LOG).groupby("incident").head(20).to_csv(tmp_path / "normal.csv", index=False)
    more = ("--group", "incident", "--normal", tmp_path / "normal.csv") * grouped
    asked = ("defend", *DEMO, *more, "--steps", 40, "--effort", "quick", "--out", tmp_path / "run")
    code, output, _ = cli(*asked, "--json")
    summary = json.loads(output)
    cost = summary["cost"]
    assert code == 0 and cost["lost_incidents"] == 0 and cost["new_alarms"] is None
    assert cost["false_alarms"] <= 1.02 * cost["false_alarms_before"]
    audits = [summary_of(tmp_path / "run" / side)["results"][0] for side in ("before", "after")]
    assert summary["fresh"]["before"] == audits[0]["succeeded"] / len(audits[0]["incidents"])
    assert audits[1]["already"] == audits[0]["already"] == 0
    assert "false alarms in normal running" in (tmp_path / "run/report.html").read_text()
    assert json.loads(cli(*asked, "--json")[1])["fresh"] == summary["fresh"]


def test_nothing_that_is_held_out_shares_a_row_with_the_training():
    log = pd.DataFrame(0.0, index=range(2000), columns=NAMES)
    log.loc[log.index % 200 > 180, "a"] = 3
    job = job_for(mixing(4, 0), log, 0.5, {"goal": Hide(0.3), "alarm": "2/3", **SLIDING})
    fitting, windows = _fitting(job, Plan(0.5)), job.samples.windows.table
    trained, held = (
        set(windows.rows_of(part).ravel())
        for part in (fitting.split.training, fitting.split.report)
    )
    assert fitting.held_out == [1, 5, 9] and trained and held and not trained & held


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "as --normal"), ({"limit": 1}, "needs two"), ({"method": "paper"}, "fresh or tune")],
)
def test_a_defence_of_incidents_says_what_it_lacks(options, message):
    asked = {"goal": Hide(0.1), "group": "event", **SLIDING, **options}
    with pytest.raises(alma.AlmaError, match=message):
        alma.defend(mixing(4, 0), growing([0.1, 0.2, 0.3]), 0.5, **asked)


def smoothing(width):
    """Its error is a running mean, so a wider one raises longer runs of alarms."""

    def forward(_, windows):
        return windows - windows[:, -width:].mean(1, keepdim=True)

    return Wrapped(nn.Identity(), forward)


def steps_in_a_log(folder):
    log = pd.DataFrame(0.0, index=range(200), columns=NAMES)
    log.loc[(log.index % 50 // 10) == 2, "a"] = 1
    log.to_csv(folder / "log.csv", index=False)
    (folder / "models.py").write_text(
        "from tests.test_incidents import smoothing, halving\n"
        "def old():\n    return smoothing(1)\n"
        "def new():\n    return smoothing(8)\n"
    )
    return folder / "log.csv", "--window", 8, "--stride", 1, "--layout", "ntc", "--steps", 40


@pytest.mark.slow
def test_a_baseline_with_other_incidents_does_not_weaken_the_attack(cli, tmp_path):
    data, models = steps_in_a_log(tmp_path), tmp_path / "models.py"
    asked = (*data, "--eps", 0.9, "--json")

    def audit(model, threshold, out, *more):
        words = f"{models}:{model}", *asked, "--goal", f"hide:{threshold}", "--out", tmp_path / out
        code, output, _ = cli("audit", *words, *more)
        return code, json.loads(output)

    audit("old", 0.2, "old")
    against = "--baseline", tmp_path / "old"
    code, summary = audit("new", 0.01, "new", *against, "--fail-above", 0.05)
    assert code == 3 and summary["results"][0]["succeeded"] == 4
    assert [(c["before"], c["now"]) for c in summary["baseline"]["changes"]] == [(4, 4), (4, 4)]

    code, summary = audit("new", 9, "blind", *against, "--fail-worse", 0.05)
    assert code and (4, 0) in [(c["before"], c["now"]) for c in summary["baseline"]["changes"]]
    replay = "replay", tmp_path / "old", f"{models}:new", "--threshold", 9
    assert cli(*replay, "--out", tmp_path / "replay")[0] == 0


def test_a_defence_gains_nothing_by_longer_alarms(tmp_path):
    asked = {"goal": Hide(0.05), "window": 8, "stride": 1, "layout": "ntc"}
    job = job_for(smoothing(1), steps_in_a_log(tmp_path)[0], 0.9, asked)
    longer = job_for(smoothing(8), tmp_path / "log.csv", 0.9, asked)
    spans = np.stack([job.samples.incidents.own, longer.samples.incidents.own])
    widened = with_alarms_of(longer.model, job).samples.incidents.own
    assert (spans[0] != spans[1]).any()
    assert widened.tolist() == np.stack([spans.min((0, 2)), spans.max((0, 2))], 1).tolist()


def test_a_rule_of_the_users_leaves_short_groups_out():
    log = log_with_faults(3).assign(event=["x"] * 84 + ["y"] * 6)
    asked = {"group": "event", "alarm": lambda scores: scores.unfold(0, 5, 1).mean(1), **SLIDING}
    found = alma.attack(halving(), log, 0.5, goal=Hide(0.15), steps=5, **asked)
    assert found.names == ("event x",) and "left out: y" in " ".join(found.data_notes)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [60, 500, 2000])
def test_queries_for_a_long_incident_stay_in_their_budget(queries):
    asked = {"goal": Hide(0.1), "group": "event", **SLIDING}
    closed = alma.Autoencoder(lambda windows: windows / 2, value_range=None)
    found = alma.attack(closed, growing([0.01], 300), 0.7, queries=queries, **asked)
    assert found.queries <= queries
    assert found.delay.item() >= 60 or queries == 60  # of the 70 rows that eps is worth

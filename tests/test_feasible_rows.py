"""Rows that could exist: directions, one-hot categories and linear constraints."""

import itertools
import json
import os

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from torch import nn

import alma
from alma.goals import FalseAlarm, Hide
from alma.problem.threats.linear_rules import parse_rule
from tests.support import Wrapped, table_of

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore::UserWarning")]

NUMBERS = ["count", "a", "b"]
SIZES = {"port": 4, "flag": 3}
MEMBERS = {name: [f"{name}_{n}" for n in range(size)] for name, size in SIZES.items()}
NAMES = [*NUMBERS, *MEMBERS["port"], *MEMBERS["flag"]]


def records(seed, count=12):
    draws = np.random.default_rng(seed)
    table = pd.DataFrame({"count": draws.integers(0, 9, count)})
    table[["a", "b"]] = draws.uniform(0, 0.6, (count, 2)).round(2)
    for name, size in SIZES.items():
        table[MEMBERS[name]] = np.eye(size, dtype=int)[draws.integers(size, size=count)]
    return table


def described():
    columns = pd.DataFrame({"column": NAMES, "low": 0.0, "high": [20.0] + [1.0] * 9})
    columns["mean"], columns["std"] = [4] + [0.3] * 9, [3, 0.2, 0.3] + [0.45] * 7
    columns["increment"], columns["tolerance"] = [1, 0, 0] + [1] * 7, 1.0
    columns["category"] = [""] * 3 + ["port"] * 4 + ["flag"] * 3
    return columns.assign(direction=["up"] + [""] * 9)


def network(seed, window=1):
    torch.manual_seed(seed)
    width = len(NAMES) * window
    layers = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, width))
    with torch.no_grad():
        layers[0].weight *= 4
        layers[2].weight *= 3
    return Wrapped(layers, lambda inner, rows: inner(rows.flatten(1)).view(rows.shape))


@torch.no_grad()
def errors(model, columns, values):
    rows = torch.tensor((values - columns["mean"].values) / columns["std"].values).float()
    return (model(rows) - rows).square().mean(1).numpy()


def every_row(row, reach, max_changed=None, frozen=()):
    """Yield each choice of members with each whole count within reach."""
    for more, port, flag in itertools.product(range(reach + 1), range(4), range(3)):
        new = np.concatenate([row[:3], np.eye(4)[port], np.eye(3)[flag]])
        new[0] += more
        changed = sum((new[part] != row[part]).any() for part in np.split(range(10), [3, 7]))
        if changed <= (max_changed or 3) and all(new[place] == row[place] for place in frozen):
            yield new


def attacked_in(folder):
    return pd.read_csv(folder / "tables/00/attacked.csv", converters=dict.fromkeys(NAMES, float))


@pytest.mark.parametrize("goal", [Hide(1e-9), FalseAlarm(1e9)], ids=["hide", "false-alarm"])
@pytest.mark.parametrize(
    ("eps", "max_changed", "frozen"),
    [
        (0, None, ()),
        (0, 1, (4,)),
        pytest.param(0.7, None, (4,), marks=pytest.mark.slow),
        pytest.param(0.7, 1, (), marks=pytest.mark.slow),
        pytest.param(0.7, 2, (), marks=pytest.mark.slow),
    ],
)
def test_the_result_is_that_of_trying_every_combination(goal, eps, max_changed, frozen):
    model, table, columns = network(1), records(1), described()
    columns.loc[[1, 2, *frozen], "tolerance"] = 0
    found = alma.attack(model, table, eps, columns=columns, goal=goal, max_changed=max_changed)
    best = min if isinstance(goal, Hide) else max
    exact = [
        best(errors(model, columns, np.stack([*every_row(row, int(3 * eps), max_changed, frozen)])))
        for row in table.values
    ]
    assert found.score.tolist() == pytest.approx(exact, rel=1e-5)


def test_a_closed_detector_gets_its_swaps_too():
    model, table, columns = network(2), records(2), described()
    closed = alma.Autoencoder(lambda rows: model(torch.as_tensor(rows)).detach(), value_range=None)
    found = alma.attack(closed, table, 0, columns=columns, goal=Hide(1e-9), queries=300)
    exact = [min(errors(model, columns, np.stack([*every_row(row, 0)]))) for row in table.values]
    assert found.score.tolist() == pytest.approx(exact, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("relation", ["<=", "=="])
def test_constraints_leave_the_optimum_of_a_linear_program(relation):
    """The score is linear, and a gains far more than b, for which it must be traded."""
    weights, draws = np.array([5.0, 1, -2, 0.5]), np.random.default_rng(0)
    rows = draws.dirichlet(np.ones(3), 8)[:, :2] if relation == "<=" else draws.dirichlet([1, 1], 8)
    table = pd.DataFrame(np.hstack([rows, draws.uniform(0, 1, (8, 2))]), columns=list("abcd"))
    goal = FalseAlarm(1e9, error=lambda x, _: x @ torch.tensor(weights).float())
    rules = [f"a + b {relation} 1", "2*c - d >= -1"]
    asked = {"goal": goal, "constraints": rules, "bounds": (0, 1), "only": ",,,up"}
    found = alma.attack(Wrapped(nn.Identity(), lambda _, x: x / 2), table, 0.3, **asked)
    for row, score in zip(table.values, found.score.tolist(), strict=True):
        low, high = (row - [0.3, 0.3, 0.3, 0]).clip(0), (row + 0.3).clip(max=1)
        sums = [[0, 0, -2, 1], [1, 1, 0, 0], [-1, -1, 0, 0]]
        limits = [1, 1 + 1e-9, -(relation == "==")]
        exact = linprog(-weights, sums, limits, bounds=np.stack([low, high], 1))
        assert score == pytest.approx(-exact.fun, abs=2e-3)


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("ALMA_EXAMPLES", 25)))
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([{}, {}, {"window": 2, "stride": 2}, {"window": 3, "stride": 1}]),
    layout=st.sampled_from(["ntc", "nct"]),
    goal=st.sampled_from(["hide", "false-alarm", "damage"]),
    rules=st.sets(st.sampled_from(["a + b <= 1", "a - b == 0", "count + 9*flag_1 <= 10"])),
    threats=st.sets(st.sampled_from(["l2", "few", "smallest", "queries", "through"])),
)
def test_every_written_row_is_legal(tmp_path_factory, seed, shape, layout, goal, rules, threats):
    table, columns, out = records(seed).assign(event=0), described(), tmp_path_factory.mktemp("run")
    columns.loc[4, "tolerance"], columns.loc[2, "direction"] = 0, "down"
    asked, length = {**shape, "layout": layout if shape else None}, shape.get("window", 1)
    if shape.get("stride") == 1:
        asked["group"], goal = "event", goal.replace("damage", "hide")
    asked |= {"queries": 150} if "queries" in threats else {"steps": 8}
    audit = alma.audit(
        network(seed, length), table, 1.2, columns=columns, out=out, constraints=sorted(rules),
        goal=goal, threshold={"hide": 1.7, "false-alarm": 4, "damage": 3}[goal],
        norm="l2" if "l2" in threats else "linf", max_changed=2 if "few" in threats else None,
        smallest="smallest" in threats, through=torch.tanh if "through" in threats else None,
        **asked,
    )  # fmt: skip
    before, after = table[NAMES], attacked_in(out)[NAMES]
    change = after - before
    assert (change["count"] >= 0).all() and (change["count"] % 1 == 0).all()
    assert (change["b"] <= 0).all() and not change["port_1"].any()
    assert (after >= 0).all(axis=None) and (after <= columns["high"].values).all(axis=None)
    for members in MEMBERS.values():
        assert (
            after[members].isin([0, 1]).all(axis=None) and (after[members].sum(axis=1) == 1).all()
        )
    for rule in rules:
        side, relation, limit = rule.rsplit(" ", 2)
        was, now = (rows.eval(side) - float(limit) for rows in (before, after))
        assert (now <= was.clip(lower=0) + 1e-12).all()
        assert relation == "<=" or (now >= was.clip(upper=0) - 1e-12).all()
    for part in np.split(np.arange(len(table)), 1 if "group" in asked else len(table) // length):
        own = change.iloc[part]
        scaled = (own[NUMBERS] / columns["std"].values[:3]).values.ravel()
        assert np.linalg.norm(scaled, 2 if "l2" in threats else np.inf) <= 1.2 * (1 + 1e-5)
        moved = own[NUMBERS].any().sum() + sum(own[m].any(axis=None) for m in MEMBERS.values())
        assert moved <= (2 if "few" in threats else 5)
    if not shape and goal != "damage" and "through" not in threats:
        scores = errors(network(seed), columns, after.values)
        assert [float(row["score"]) for row in table_of(out)] == pytest.approx(scores, rel=1e-4)
    assert audit.summary.results[0].non_finite == 0


def test_each_row_in_time_takes_its_own_member():
    """The detector expects the members to take turns, and the log holds one throughout."""
    wanted = torch.eye(3)[torch.arange(12) % 3]
    model = Wrapped(nn.Identity(), lambda _, windows: wanted + 0 * windows)
    windows = alma.Autoencoder(model, value_range=None), torch.eye(3)[0].expand(2, 12, 3)
    found = alma.attack(*windows, 0, goal=Hide(1e-9), category="k,k,k", layout="ntc")
    assert torch.equal(found.adversarial, wanted.expand(2, 12, 3))


def test_the_command_reports_the_swaps_that_were_written(cli, tmp_path):
    (tmp_path / "model.py").write_text(
        "from tests.test_feasible_rows import network\ndef make():\n    return network(3)\n"
    )
    records(3).to_csv(tmp_path / "rows.csv", index=False)
    described().to_csv(tmp_path / "columns.csv", index=False)
    asked = (
        f"{tmp_path}/model.py:make",
        tmp_path / "rows.csv",
        "--columns",
        tmp_path / "columns.csv",
    )
    asked += ("--goal", "hide:1", "--eps", 0.5, "--steps", 20, "--out", tmp_path / "run")
    rules = ("--constraint", "a + b <= 1", "--constraint", "a <= 0.6")
    code, output, _ = cli("audit", *asked, *rules, "--json")
    swaps, counted = json.loads(output)["results"][0]["swaps"], {}
    won = [row["succeeded"] == "1" for row in table_of(tmp_path / "run")]
    for name, members in MEMBERS.items():
        sides = (
            t.loc[won, members].idxmax(axis=1) for t in (records(3), attacked_in(tmp_path / "run"))
        )
        for old, new in zip(*sides, strict=True):
            if old != new:
                counted[name, old, new] = counted.get((name, old, new), 0) + 1
    assert code == 0 and counted
    assert {(s["category"], s["before"], s["after"]): s["inputs"] for s in swaps} == counted
    assert swaps[0]["after"] in (tmp_path / "run/report.html").read_text().split('id="swaps"')[1]
    assert cli("audit", *asked, *rules[:2])[0] == 2  # other rules are another run


@pytest.mark.parametrize(
    ("options", "cell", "message"),
    [
        ({"constraints": ["a + c <= 1"]}, None, "names the column 'c'"),
        ({"constraints": ["a + b >= 3"]}, None, "No row can keep.*a, b"),
        ({"constraints": ["a <= 0.2", "a >= 0.4"]}, None, "No row can keep.*'a >= 0.4'"),
        ({"constraints": ["a * b <= 1"]}, None, "not linear"),
        ({"constraints": ["a < 1"]}, None, "cannot be read"),
        ({"constraints": ["__import__('os') <= 1"]}, None, "cannot be read"),
        ({}, (6, "flag_0", 0.5), "row 7.*'flag'.*'flag_0' is 0.5"),
        ({"only": "up"}, None, "direction already"),
        ({"universal": True}, None, "Leave out universal"),
    ],
)
def test_mistakes_are_named(options, cell, message):
    table = records(0).astype(float)
    if cell:
        table.loc[cell[:2]] = cell[2]
    with pytest.raises(alma.AlmaError, match=message):
        alma.attack(network(0), table, 0.5, columns=described(), goal=Hide(1), **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a+2*b<=1", ({0: 1, 1: 2}, -np.inf, 1)),
        ("1e-1 - a / 4 >= b - 3", ({0: -0.25, 1: -1}, -3.1, np.inf)),
        ("`in-flow` == flow rate * 2", ({2: 1, 3: -2}, 0, 0)),
    ],
)
def test_a_constraint_is_read_as_arithmetic(text, expected):
    assert parse_rule(text, ["a", "b", "in-flow", "flow rate"])[1:] == expected


@pytest.mark.slow
def test_a_defence_keeps_the_rules_too(tmp_path):
    table, model = records(4, 160), network(4)
    goal = Hide(float(np.median(errors(model, described(), table.values))))
    asked = {"goal": goal, "constraints": "a + b <= 1", "steps": 3, "effort": "quick"}
    alma.defend(model, table, 0.3, columns=described(), out=tmp_path, **asked)
    after = attacked_in(tmp_path / "after")
    assert (after[MEMBERS["port"]].sum(axis=1) == 1).all()
    assert (after[MEMBERS["port"]] != table[MEMBERS["port"]]).any(axis=None)
    assert (after["a"] + after["b"] <= (table["a"] + table["b"]).clip(lower=1) + 1e-12).all()


@pytest.mark.slow
def test_the_least_eps_is_0_where_swaps_alone_will_do():
    model, table, columns = network(5), records(5, 24), described()
    least = np.array(
        [min(errors(model, columns, np.stack([*every_row(r, 0)]))) for r in table.values]
    )
    threshold = float(np.median(least))
    found = alma.attack(
        model, table, 3, columns=columns, goal=Hide(threshold), smallest=True, steps=40
    )
    by_swaps = (least < threshold) & ~found.already.numpy()
    assert by_swaps.sum() > 4 and ((found.radius == 0).numpy() == by_swaps).all()

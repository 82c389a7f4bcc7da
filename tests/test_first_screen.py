"""What a reader is told, and whether the next step works."""

import io
import re
import shlex
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import typer
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import alma
from alma import demo, drawing
from alma.auditing.store.files import read_result
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.store.upgrade_call import call_of
from alma.auditing.summary import Summary
from alma.cli import COMMANDS, app_with, main
from alma.data.array import line_plots
from alma.defence.defence_summary import DefenceSummary
from alma.report import threshold_charts
from alma.report.next_step import FOR_DEFEND, after_defence, next_step
from alma.search.settings import EFFORTS
from alma.text import percent
from tests.support import ROOT, save_pictures, summary_of
from tests.test_gate import DETECTOR, HIDE
from tests.test_gate import MODELS as SCALED

MORE = """
def loud():
    layer = nn.Conv2d(3, 3, 1)
    layer.weight.data = torch.eye(3)[..., None, None] * 0.1 + 0.4
    layer.bias.data.fill_(-0.15)
    return nn.Sequential(layer)

def rounds():
    model = faithful()
    model.register_forward_hook(lambda _, x, y: (32 * y).round() / 32)
    return model

class Round(nn.Module):
    def forward(self, x):
        return (8 * x).round() / 8

def codec():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), Round(), nn.Conv2d(3, 3, 1))
    for layer, gains in zip(model[::2], ([1, 0.9, 0.8], [1, 1 / 0.9, 1 / 0.8])):
        layer.weight.data = torch.tensor(gains).diag()[..., None, None]
        layer.bias.data.zero_()
    return model

def conditional():
    import alma
    model = loud()
    model.forward = lambda x, label: model[0](x) + label.view(-1, 1, 1, 1)
    return alma.Autoencoder(model, arguments={"label": torch.zeros(6)})
"""


@pytest.fixture(autouse=True)
def pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(drawing, "embedded", lambda figure: "")  # the browser's tests draw them
    monkeypatch.setitem(EFFORTS, "standard", 6)
    (tmp_path / "scaled.py").write_text(SCALED + MORE)
    levels = np.random.default_rng(0).integers(40, 216, (6, 1, 8, 8)).repeat(3, 1) / 255
    save_pictures(torch.tensor(levels), tmp_path / "my photos")
    return levels


def suggested(out):
    return re.search(r"^Next: .*\n  (.*)", out, re.MULTILINE)[1]


def test_the_sentence_gives_the_psnr_against_the_original_before_and_after(cli, pixels, tmp_path):
    out = cli("attack", "scaled.py:faithful", "my photos", "--eps", "2/255,8/255")[1]
    before, after = map(float, re.match(r"A change of 8/255 .* (\S+) dB to (\S+) dB", out).groups())
    attacked = alma.attack(nn.Conv2d(3, 3, 1), "run/png/01-attacked", 0).adversarial.numpy()
    for found, inputs in ((before, pixels), (after, attacked)):
        error = np.mean((0.5 + 0.9 * (inputs.mean(1, keepdims=True) - 0.5) - pixels) ** 2)
        assert found == pytest.approx(-10 * np.log10(error), abs=0.06)
    assert out.splitlines()[0] in (tmp_path / "run/report.html").read_text()
    assert "01-attacked" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("scaled.py:loud", "my photos", "--limit", 2), "alma defend scaled.py:loud 'my photos'"),
        (
            ("--no-repairs", "scaled.py:rounds", "my photos", "--size=8"),
            "--size 8 --out run-default",
        ),
        (("scaled.py:mush", "my photos", "--min-psnr", 1, "--out", "a b"), "0 --out 'a b-clean'"),
        (("scaled.py:faithful", "my photos", "--overwrite"), "--effort standard"),
        (("scaled.py:faithful", "my photos", "--steps", 400), "--baseline run --fail-worse"),
        (
            (
                "scaled.py:faithful",
                "my photos",
                "--goal",
                "target:my photos/000.png",
                "--steps",
                300,
            ),
            "alma attack",
        ),
        ((*DETECTOR, "--goal", "hide:9", "--eps", 0.01, "--limit", 8), "--goal false-alarm:9"),
        ((*DETECTOR, *HIDE, "--steps", 40), "alma defend"),
        (("scaled.py:codec", "my photos", "--goal", "tokens", "--steps", 30), "--method tune"),
        (("scaled.py:conditional", "my photos"), "--baseline run"),
    ],
)
def test_the_next_step_can_be_pasted(cli, arguments, expected):
    out = cli("audit", *arguments)[1]
    command = suggested(out)
    assert expected in command
    words = shlex.split(command)[1:]
    shorter = ["--steps", "2"] if words[0] == "defend" else []
    code, _, errors = cli(*(word.replace("4000", "16") for word in words), *shorter)
    assert code == 0, errors


def test_a_defence_says_what_to_do_next(cli, tmp_path):
    given = "scaled.py:loud", "my photos", "--size", 8, "--crops", 16
    assert cli("defend", *given, "--method", "tune", "--steps", 2, "--out", "a b")[0] == 0
    assert 'id="next"' in (tmp_path / "a b/report.html").read_text()
    summary = read_result(tmp_path / "a b/summary.json", DefenceSummary)
    passed = tuple(replace(result, checks=()) for result in summary.results)

    def after(damage, call=summary.origin.call):
        ratio = replace(summary.fresh.ratio, value=damage, low=damage, high=damage)
        row = replace(summary.fresh, before=1, after=damage, ratio=ratio)
        origin = replace(summary.origin, call=call)
        rows = {"fresh": row, "error_to_original": row, "cost": None, "floor": None}
        return after_defence(replace(summary, results=passed, origin=origin, **rows)).command

    assert "--method tune" in after(1) and "--steps" not in after(1)
    whole = after(1, summary.origin.call.without("steps").given(train="all"))
    assert "--method fresh" in whole and "--train" not in whole
    audit = "alma audit 'a b' 'my photos' --size 8 --eps 8/255 --base scaled.py:loud"
    assert after(0.5) == f"{audit} --out 'a b-audit'"
    assert cli(*shlex.split(after(0.5))[1:])[0] == 0


def test_the_baselines_notice_gives_the_change_under_attack_first(cli, tmp_path):
    cli("audit", "scaled.py:faithful", "my photos", "--out", "before")
    cli("audit", "scaled.py:duller", "my photos", "--baseline", "before")
    notice = re.search("Against the baseline.</b>(.*)", (tmp_path / "run/report.html").read_text())
    assert re.search(
        r"At 8/255, .* 11\s% better\. With no attack, .* worse", notice[1]
    )  # 0.8 / 0.9


@pytest.mark.parametrize(
    ("share", "written"),
    [
        (0, "0 %"),
        (1e-4, "0.01 %"),
        (0.05, "5.0 %"),
        (0.5, "50 %"),
        (0.9999, "99.99 %"),
        (1, "100 %"),
    ],
)
def test_a_few_never_read_as_none_nor_nearly_all_as_all(share, written):
    assert percent(share) == written


def test_a_scaled_tables_assumptions_give_the_unit_of_eps(cli, tmp_path):
    cli("audit", *DETECTOR, *HIDE, "--limit", 4)
    origin = summary_of(tmp_path / "run")["origin"]
    said = " ".join(origin["guesses"] + origin["data_notes"])
    assert "eps and damage count in its std" in said and "own units" not in said


@pytest.mark.slow
def test_the_next_step_of_a_python_call_is_python(vae, images):
    def darker(model, attacked, clean):
        return -model(attacked).flatten(1).mean(1)

    tolerance = torch.ones(1, 32, 32)
    audit = alma.audit(vae, images, goal=darker, tolerance=tolerance, objective="output", steps=2)
    names = {"alma": alma, "model": vae, "data": images, "goal": darker, "tolerance": tolerance}
    assert eval(next_step(audit.summary).command, names).results[0].goal == "darker"


def test_a_python_next_step_reads_the_data_as_the_audit_did():
    goal = alma.goals.Hide(demo.DETECTOR_THRESHOLD)
    for model, data, options in (
        (nn.Conv2d(3, 3, 1), "my photos", {"size": 4}),
        (demo.detector(), demo.READINGS, {"columns": demo.COLUMNS, "goal": goal}),
    ):
        first = alma.audit(model, data, 1e-4, steps=2, **options).summary
        names = {"alma": alma, "model": model, "data": data}
        again = eval(next_step(first).command, names).summary
        assert (again.input_shape, again.columns) == (first.input_shape, first.columns)


FLAGS = [["--json"], ["--no-repairs"], ["--out", "m"], ["--value-range=-1,1"], ["--size", "d 'x"]]


@given(st.permutations([*FLAGS, ["m"], ["d"]]).filter(lambda p: p.index(["m"]) < p.index(["d"])))
def test_a_command_of_format_1_is_read_back_in_any_order(parts):
    command = shlex.join(["alma", "audit", *(word for part in parts for word in part)])
    call = call_of({"model": "m", "data": "d", "command": command})
    flags = [half for part in parts if part in FLAGS for word in part for half in word.split("=")]
    assert shlex.split(str(call)) == ["alma", "audit", "m", "d", *flags]


def test_a_command_is_stored_as_options_that_give_it_back(cli, tmp_path):
    flags = "--eps 2/255 --eps 4/255 --no-repairs --value-range -1,1 --fail-above 30 --out 'a b'"
    cli("audit", "scaled.py:faithful", "my photos", *shlex.split(flags))
    call = read_result(tmp_path / "a b/summary.json", Summary).origin.call
    assert str(call) == f"alma audit scaled.py:faithful 'my photos' {flags}"


def test_a_defence_is_given_every_flag_that_describes_the_model_the_data_or_the_threat():
    commands = typer.main.get_command(app_with(["audit", "defend"])).commands
    audit, defend = ({option.name for option in commands[n].params} for n in ("audit", "defend"))
    its_own = {
        "model",
        "data",
        "eps",
        "out",
        "json",
        "overwrite",
        "steps",
        "effort",
        "time",
        "seed",
        "limit",
    }
    assert set(FOR_DEFEND) == (audit & defend) - its_own


def test_the_summary_gives_the_steps_that_were_taken(monkeypatch):
    monkeypatch.setitem(EFFORTS, "standard", 400)
    passes = []
    model = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6))
    model[0].register_forward_hook(lambda _, x, y: passes.append(y.requires_grad))
    raw, rows = alma.Autoencoder(model, value_range=None), torch.randn(2, 6)
    alma.attack(raw, rows, 0.1)
    taken = sum(passes)
    said = alma.audit(raw, rows, 0.1).summary.origin.settings["steps"]
    assert said == 400 and 0.8 * said <= taken <= said  # the rest are passes with no gradient


def test_a_folder_of_the_first_release_gets_the_same_first_screen(cli, tmp_path):
    shutil.copytree(ROOT / "tests/samples/released-bc4564c/audit-finished", "old")
    assert cli("report", "old")[0] == 0
    page = (tmp_path / "old/report.html").read_text()
    assert "takes the output from 15.4 dB to" in page and "alma attack model inputs.npy" in page


def test_models_are_ranked_by_attacked_quality_so_mush_cannot_win(cli, tmp_path):
    for name in ("mush", "duller", "faithful"):
        cli("audit", f"scaled.py:{name}", "my photos", "--eps", "1/255", "--out", name)
    damages = [summary_of(tmp_path / n)["results"][0]["mean_damage"] for n in ("mush", "faithful")]
    code, out, _ = cli("report", "mush", "duller", "faithful")
    assert code == 0 and damages[0] < damages[1] and "faithful holds up best" in out
    assert re.findall(r"(1|2|in doubt) +(\w+) +scaled", out) == [
        ("1", "faithful"), ("2", "duller"), ("in doubt", "mush"),
    ]  # fmt: skip
    shutil.copytree("faithful", "twin")
    assert "cannot be told apart" in cli("report", "faithful", "twin")[1]
    assert cli("report", "mush", "twin", "--out", "scaled.py")[0] == 2
    assert "class Scaled" in (tmp_path / "scaled.py").read_text()
    cli("audit", "scaled.py:faithful", "my photos", "--limit", 2, "--out", "fewer")
    assert "inputs differ" in cli("report", "faithful", "fewer")[2]


@pytest.mark.parametrize("layout", ["ntc", "nct"])
def test_every_panel_plots_the_attacked_channel_against_time(monkeypatch, tmp_path, layout):
    windows, tolerance = torch.randn(2, 5, 9), torch.eye(9)[7:8]  # more channels than moments
    if layout == "nct":
        windows, tolerance = windows.mT, tolerance.T
    model = alma.Autoencoder(nn.Sequential(nn.Identity(), nn.Tanh()), value_range=None)
    drawn = []
    monkeypatch.setattr(line_plots, "_draw", lambda axes, values, *_: drawn.append(values))
    monkeypatch.setattr("matplotlib.figure.Figure.legend", lambda *_, **__: None)
    alma.audit(model, windows[:1], 0.1, tolerance=tolerance, layout=layout, out="run")
    channel = windows[0, :, 7] if layout == "ntc" else windows[0, 7]
    assert torch.allclose(drawn[0].float(), channel)
    assert torch.allclose(drawn[2].float(), channel.tanh())


def test_a_million_rows_draw_the_exact_curve_with_few_points(cli, tmp_path):
    cli("audit", *DETECTOR, *HIDE, "--smallest")
    summary, count = read_result(tmp_path / "run/summary.json", Summary), 10**6
    summary = replace(summary, results=(replace(summary.headline, images=count, already=0),))
    radius, before = torch.rand(count).double() * 0.4, torch.rand(count) + 1
    radius[radius > 0.2] = torch.inf
    after = before.where(radius.isinf(), demo.DETECTOR_THRESHOLD / 2)
    stored = Shards(RunStore(tmp_path / "run"), 0).scores()
    scores = replace(
        stored, index=torch.arange(count), radius=radius, clean_score=before, score=after
    )
    sizes, counts = threshold_charts.count_against_eps(summary, scores).axes[0].lines[0].get_data()
    assert len(sizes) < 500
    assert all(counts[at] == (radius <= sizes[at]).sum() for at in (1, 200, -1))
    assert (
        sum(len(line.get_xdata()) for line in threshold_charts.each(summary, scores).axes[0].lines)
        < 3000
    )


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_nothing_crashes_where_the_encoding_lacks_a_character(monkeypatch, encoding):
    shutil.copytree("my photos", "写真")
    streams = {name: io.TextIOWrapper(io.BytesIO(), encoding) for name in ("stdout", "stderr")}
    for name, stream in streams.items():
        monkeypatch.setattr(sys, name, stream)
    model = ["scaled.py:faithful", "写真"]
    commands = [["--help"], *([name, "--help"] for name in COMMANDS)]
    commands += [["audit", *model, "--out", "結果"], ["conditioning", *model], ["report", "結果"]]
    assert [main(command) for command in commands] == [0] * len(commands)
    assert main(["report", "無"]) == 2
    streams["stdout"].flush()
    assert b"sigma max" in streams["stdout"].buffer.getvalue()

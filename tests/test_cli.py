"""The commands, through `main(argv)`."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import alma
from alma import demo
from alma.cli import COMMANDS
from tests import models
from tests.support import MODELS, damage_of, save_pictures, shared, summary_of, table_of

QUICK = ("--steps", 5)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(cli, command):
    code, out, _ = cli(command, "--help")
    assert code == 0 and f"Example: alma {command}" in out


@pytest.mark.parametrize(
    ("model", "options", "remedy"),
    [
        ("nowhere.py:make", (), "nowhere.py does not exist"),
        (MODELS, (), ":make_model"),
        (f"{MODELS}:kodek", (), "codec"),
        (f"{MODELS}:broken", (), "KeyError"),
        (f"{MODELS}:codec", ("--size", 20), "--size"),
        (f"{MODELS}:codec", ("--weights", "nothing.pt"), "nothing.pt"),
        (demo.MODEL, ("--eps", 8), "did you mean 8/255?"),
        (demo.MODEL, ("--size", "big"), "WIDTHxHEIGHT"),
        (demo.MODEL, ("--device", "cuda:99"), "--device auto"),
        (demo.MODEL, ("--effort", "max"), "quick, standard, thorough"),
        (demo.MODEL, ("--option", "depth=3"), "no option 'depth'"),
        (demo.MODEL, ("--value-range", "low"), "--value-range"),
        (demo.MODEL, ("--out", MODELS), "is a file"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(
    cli, photos, tmp_path, model, options, remedy
):
    code, out, errors = cli("audit", model, photos, *options)
    assert (code, out) == (2, "") and remedy in errors
    assert errors.count("\n") == 1 and not list(tmp_path.iterdir())


def test_json_is_alone_on_standard_output_and_progress_is_quiet(cli, photos, tmp_path):
    code, out, errors = cli(
        "audit", f"{MODELS}:chatty", photos, "--eps", "2/255,0.03", "--json", *QUICK
    )
    assert code == 0 and json.loads(out) == summary_of(tmp_path / "run")
    assert [result["eps"] for result in json.loads(out)["results"]] == [2 / 255, 0.03]
    assert set(errors.split()) == {"building", "running"}


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left(photos):
    main, terminal = pty.openpty()
    command = [sys.executable, "-m", "alma", "audit", f"{MODELS}:slow", photos, "--steps", "200"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # reading fails once the command has closed its end
            while chunk := os.read(main, 4096):
                shown += chunk
    assert process.returncode == 0 and re.search(rb"Attacking.*0:00:\d\d.*left", shown)


@pytest.mark.slow
def test_the_gate_has_a_code_for_damage_and_one_for_doubt(cli, photos):
    sound = ("audit", demo.MODEL, photos, "--limit", 4, "--effort", "quick")
    assert [cli(*sound, "--fail-above", most)[0] for most in (100, 0.1)] == [0, 3]
    blind = ("audit", f"{MODELS}:codec", photos, "--no-repairs", "--out", "blind", *QUICK)
    assert cli(*blind, "--fail-above", 100)[0] == 4
    code, out, _ = cli(*blind)
    assert code == 0 and "cannot be trusted" in out


def test_attack_writes_pngs_and_weights_reach_the_factorys_model(cli, photos, tmp_path):
    model = models.grey()
    save_file({f"module.{k}": v for k, v in model.state_dict().items()}, "weights.safetensors")
    code, _, _ = cli("attack", f"{MODELS}:grey", photos, "--weights", "weights.safetensors", *QUICK)
    clean, attacked = (
        alma.attack(model, tmp_path / f"run/png/00-{side}", 0).adversarial
        for side in ("original", "attacked")
    )
    expected = damage_of(model, clean, attacked).mean().item()
    assert code == 0 and clean.shape == (16, 1, 32, 32)
    assert summary_of(tmp_path / "run")["results"][0]["mean_png_damage"] == pytest.approx(expected)


@pytest.mark.slow
def test_a_run_folder_among_the_pictures_is_not_read_as_data(cli, images, tmp_path):
    save_pictures(images, tmp_path)
    assert [cli("attack", demo.MODEL, ".", "--steps", 1)[0] for _ in range(2)] == [0, 0]


def test_a_table_of_raw_numbers_is_audited_with_line_plots(cli, tmp_path):
    np.save("rows.npy", 50 * np.random.default_rng(0).normal(size=(9, 40)))
    arguments = ("audit", f"{MODELS}:detector", "rows.npy", "--eps", 8, *QUICK)
    assert "--value-range none" in cli(*arguments)[2]
    assert cli(*arguments, "--value-range", "none")[0] == 0
    report = (tmp_path / "run/report.html").read_text()
    assert "case lines" in report and "data:image/png" not in report


def test_names_stay_text_in_the_table_and_the_terminal(cli, images, tmp_path):
    names = ["<img src=x onerror=alert(1)>.png", "=1+1.png", "@a\x1b[31m.png", "[bold]b.png"]
    save_pictures(images, tmp_path / "odd", names)
    assert cli("audit", demo.MODEL, "odd", *QUICK)[0] == 0
    escaped = [name.replace("\x1b", "\\x1b") for name in names]
    assert [row["name"].lstrip("'") for row in table_of(tmp_path / "run")] == escaped
    assert not any(row["name"][0] in "=@" for row in table_of(tmp_path / "run"))
    for name in names:
        (tmp_path / "odd" / name).write_bytes(b"broken")
        errors = cli("audit", demo.MODEL, tmp_path / "odd" / name)[2]
        assert name.replace("\x1b", "\\x1b") in errors and "\x1b" not in errors


def test_report_rebuilds_the_page_from_the_folder_alone(cli, photos, tmp_path):
    cli("audit", demo.MODEL, photos, *QUICK)
    page = (tmp_path / "run/report.html").read_bytes()
    (tmp_path / "run").rename("moved")
    (tmp_path / "moved/report.html").unlink()
    assert cli("report", "moved")[0] == 0 and (tmp_path / "moved/report.html").read_bytes() == page
    assert "not a run folder" in cli("report", photos)[2]


def test_conditioning_lists_the_layers(cli, photos, vae):
    layers = json.loads(cli("conditioning", demo.MODEL, photos, "--json")[1])["layers"]
    kappa = next(layer["kappa"] for layer in layers if layer["name"] == "fc1")
    assert kappa == pytest.approx(torch.linalg.cond(vae.fc1.weight.double()).item())
    assert "whole decoder" in cli("conditioning", demo.MODEL, photos)[1]


def test_a_trained_folder_is_audited_and_guarded(cli, photos, tmp_path):
    train = ("train", photos, "--size", 16, "--crops", 40, "--family", "tc-vae")
    assert cli(*train, "--steps", 10)[0] == 0
    assert "another steps" in cli(*train, "--steps", 11)[2]
    for model in ("model", demo.MODEL):
        assert cli("audit", model, photos, "--out", "model", "--overwrite")[0] == 2
    assert cli("audit", "model", photos, *QUICK)[0] == 0
    assert summary_of(tmp_path / "run")["input_shape"] == [3, 16, 16]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvae_tiny.pt", "diffae_tiny.ckpt"])
def test_published_checkpoints_are_audited_and_compared(cli, photos, name, undrawn):
    short = (
        ("--option", "inversion_steps=2", "--option", "render_steps=2") if "diffae" in name else ()
    )
    common = (shared(f"formats/{name}"), photos, "--limit", 2, "--steps", 2, *short)
    assert cli("audit", *common)[0] == 0
    assert cli("compare", *common, "--distances", "l2", "--out", "compared")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "operation"),
    [("photo_vae", None), ("codec", "round"), ("vq", "argmin"), ("saturated", "tanh")],
)
def test_arena_models_need_no_hint_and_their_blocker_is_named(cli, tmp_path, name, operation):
    model, photos = f"{shared('arena/models.py')}:{name}", shared("photos/test")
    assert cli("audit", model, photos, "--size", 32, "--limit", 4, "--steps", 150)[0] == 0
    summary = summary_of(tmp_path / "run")
    assert summary["trusted"]
    assert [b["operation"] for b in summary["results"][0]["blockers"]] == [operation] * bool(
        operation
    )

"""Killing, resuming and sharding, with real processes."""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from alma.cli import main
from tests.support import MODELS, damages_in, summary_of

pytestmark = pytest.mark.usefixtures("undrawn")

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
ALMA = [sys.executable, "-m", "alma"]
TWO_WORKERS = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    *("-m", "alma"),
]
CHOSEN = ("--objective", "output")
"""Leaves a finished batch as it is. The default attack adds to it what the checks find."""


def audit(factory, photos, out, *options):
    settings = ("--steps", 8, "--batch-size", 2, "--out", out, *options)
    return [str(part) for part in ("audit", f"{MODELS}:{factory}", photos, *settings)]


def run(command, environment=ONE_THREAD, **options):
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=120, **options
    )


def finished_batches(folder):
    files = folder.glob("perturbations/*.safetensors")
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_uninterrupted_result(photos, tmp_path):
    options = ("--eps", "0.01,0.03", *CHOSEN)
    assert run(ALMA + audit("slow", photos, tmp_path / "whole", *options)).returncode == 0
    folder, chance, seen = tmp_path / "killed", random.Random(0), {}
    command = ALMA + audit("slow", photos, folder, *options)
    for how, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGKILL, -9)):
        wanted = len(seen) + chance.randint(1, 4)
        with subprocess.Popen(
            command, env=ONE_THREAD, stderr=subprocess.PIPE, text=True
        ) as process:
            while len(finished_batches(folder)) < wanted and process.poll() is None:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.08))
            process.send_signal(how)
            errors = process.communicate(timeout=60)[1]
        assert process.returncode == code and "Traceback" not in errors, errors
        assert seen.items() <= finished_batches(folder).items()
        seen = finished_batches(folder)
    assert len(seen) < 16 and run(command).returncode == 0
    assert seen.items() <= finished_batches(folder).items()
    assert (folder / "images.csv").read_text() == (tmp_path / "whole/images.csv").read_text()
    assert summary_of(folder)["results"] == summary_of(tmp_path / "whole")["results"]


@pytest.mark.slow
def test_a_folder_takes_one_command_at_a_time_and_a_kill_frees_it(photos, tmp_path, cli):
    out, environment = tmp_path / "run", ONE_THREAD | {"WAIT_FOR": str(tmp_path / "never")}
    second = audit("codec", photos, out, "--limit", 2, "--overwrite")
    with subprocess.Popen(ALMA + audit("waits", photos, out), env=environment) as first:
        try:
            while not (out / "run.json").exists() and first.poll() is None:
                time.sleep(0.02)
            record = (out / "run.json").read_bytes()
            for command in (
                second,
                ["report", out],
                ["train", photos, "--out", out, "--overwrite"],
            ):
                code, _, errors = cli(*command)
                assert code == 2 and "Another command is writing" in errors
            assert (out / "run.json").read_bytes() == record
        finally:
            first.kill()
    assert cli(*second)[0] == 0 and summary_of(out)["results"][0]["images"] == 2


@pytest.mark.slow
def test_a_full_disk_is_explained_and_loses_nothing(photos, tmp_path):
    def allow_only_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    arguments = audit("Altered", photos, tmp_path)
    stopped = run(ALMA + arguments, preexec_fn=allow_only_small_files)
    assert stopped.returncode == 1 and "disk is full" in stopped.stderr
    before = finished_batches(tmp_path)
    assert len(before) == 8 and main(arguments) == 0 and finished_batches(tmp_path) == before


@pytest.mark.slow
def test_two_workers_give_one_workers_results_even_after_one_dies(photos, tmp_path):
    assert main(audit("Altered", photos, tmp_path / "one", *CHOSEN)) == 0
    command = TWO_WORKERS + audit("dies_on_second_worker", photos, tmp_path / "two", *CHOSEN)
    assert run(command, ONE_THREAD | {"DIE": str(tmp_path / "two")}).returncode != 0
    before = finished_batches(tmp_path / "two")
    assert 0 < len(before) < 8
    resumed = run(command)
    assert resumed.returncode == 0 and resumed.stdout.count("Report:") == 1
    assert before.items() <= finished_batches(tmp_path / "two").items()
    torch.testing.assert_close(
        damages_in(tmp_path / "two"), damages_in(tmp_path / "one"), rtol=1e-3, atol=0
    )


@pytest.mark.slow
def test_two_workers_explore_for_a_goal_as_one_does(photos, tmp_path):
    options = ("--goal", "quality", "--limit", 4, "--steps", 100)
    assert main(audit("Altered", photos, tmp_path / "one", *options)) == 0
    assert run(TWO_WORKERS + audit("Altered", photos, tmp_path / "two", *options)).returncode == 0
    one, two = (summary_of(tmp_path / name)["results"][0] for name in ("one", "two"))
    assert two["mean_score"] == pytest.approx(one["mean_score"], rel=1e-3)
    assert two["mean_score"] < two["mean_clean_score"] and two["goal"] == "quality"


@pytest.mark.slow
def test_no_worker_leaves_before_the_report_is_written(photos, tmp_path):
    command = TWO_WORKERS + audit("outlives_the_report", photos, tmp_path / "run", "--limit", "4")
    assert run(command, ONE_THREAD | {"OUT": str(tmp_path / "run")}).returncode == 0
    assert (tmp_path / "seen-by-1").read_text() == "True"


@pytest.mark.slow
def test_two_workers_fit_the_same_universal_perturbation(photos, tmp_path):
    assert main(audit("Altered", photos, tmp_path / "one", "--universal")) == 0
    assert (
        run(TWO_WORKERS + audit("Altered", photos, tmp_path / "two", "--universal")).returncode == 0
    )
    one, two = (
        load_file(tmp_path / name / "perturbations/00-universal.safetensors")["perturbation"]
        for name in ("one", "two")
    )
    assert torch.cosine_similarity(one.flatten(), two.flatten(), 0) == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(
        damages_in(tmp_path / "two"), damages_in(tmp_path / "one"), rtol=1e-3, atol=0
    )


@pytest.mark.slow
def test_the_workers_group_ends_with_the_job_even_if_it_trains(tmp_path):
    # A group that lives on has threads, which can abort the process as Python exits.
    (tmp_path / "job.py").write_text(
        "import gc, weakref, torch\n"
        "from alma.search.workers import launched_workers\n"
        "with launched_workers(torch.device('cpu')):\n"
        "    group = weakref.ref(torch.distributed.group.WORLD)\n"
        "    torch.optim.Adam([torch.zeros(1, requires_grad=True)])\n"
        "gc.collect()\n"
        "assert group() is None\n"
    )
    done = run([*TWO_WORKERS[:-2], str(tmp_path / "job.py")])
    assert done.returncode == 0, done.stderr

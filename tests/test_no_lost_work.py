"""A run folder never gives an old answer to a new question, and never loses work unannounced."""

import shutil
import threading
import warnings
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import alma
from alma.data import DataOptions, open_samples
from alma.errors import is_out_of_memory
from alma.goals import Quality
from alma.gradients import script
from alma.model.execution import gains_from_channels_last
from alma.model.precision import deterministic_kernels
from tests.support import MODELS, Wrapped, damage_of, notes_of, save_pictures, summary_of

pytestmark = pytest.mark.usefixtures("undrawn")

ROWS = torch.rand(6, 4, generator=torch.Generator().manual_seed(0))


def doubling():
    return alma.Autoencoder(Wrapped(nn.Identity(), lambda inner, x: 2 * inner(x)), value_range=None)


def threat_of(columns):
    class FirstColumns(alma.threats.Threat):
        def project(self, change, low, high):
            return change.clamp(low, high) * (torch.arange(4) < columns)

    return FirstColumns


@pytest.mark.slow
def test_a_threat_that_reads_a_changed_variable_is_another_run(tmp_path):
    def damage(columns, **options):
        asked = {"threat": threat_of(columns), "steps": 8, "out": tmp_path}
        return alma.audit(doubling(), ROWS, 0.1, **asked, **options).results[0].mean_damage

    assert damage(1) == damage(1) == pytest.approx(0.2, rel=1e-4)
    with pytest.raises(alma.AlmaError, match=r"rule of the threat.*--overwrite"):
        damage(4)
    assert damage(4, overwrite=True) == pytest.approx(0.4, rel=1e-4)


def test_a_threat_that_changes_for_one_row_only_is_another_run(tmp_path):
    def audit(most):
        class Plausible(alma.threats.Threat):
            def apply(self, clean, indices, delta):
                return super().apply(clean, indices, delta).where(clean < most, clean)

        rows = ROWS.repeat(10, 1).index_fill(0, torch.tensor(7), 6)
        alma.audit(doubling(), rows, 0.1, threat=Plausible, steps=2, out=tmp_path)

    audit(5)
    with pytest.raises(alma.AlmaError, match="rule of the threat"):
        audit(9)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_run_resumes_with_another_batch_size(dtype, images, tmp_path):
    model = alma.load(f"{MODELS}:convolutional").to(dtype)
    # As kernels do, this rounds otherwise for each size of batch.
    shift = torch.finfo(dtype).eps
    model = Wrapped(model, lambda inner, x: inner(x) * (1 + shift * (len(x) % 2)))
    alma.audit(model, images, steps=4, batch_size=4, out=tmp_path)
    (shard,) = tmp_path.glob("perturbations/*")
    written = shard.stat().st_mtime_ns
    alma.audit(model, images, steps=4, batch_size=1, out=tmp_path)
    assert shard.stat().st_mtime_ns == written


def test_work_that_no_longer_holds_is_discarded_only_after_a_warning(tmp_path):
    gain = [1.0]

    def goal(model, attacked, clean):
        return gain[0] * (model(attacked) - model(clean)).sum(1)

    def audit():
        return alma.audit(doubling(), ROWS, 0.1, goal=goal, steps=8, out=tmp_path).results[0]

    audit()
    gain[0] = 3.0
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="discarded"):
        audit()
    assert any(tmp_path.glob("perturbations/*"))
    with pytest.warns(UserWarning, match="now score differently"):
        assert audit().mean_score == pytest.approx(3 * 2 * 0.1 * 4, rel=1e-4)


@pytest.mark.parametrize("out", ["photos", "photos/cats", "."])
def test_an_out_folder_that_holds_inputs_is_refused(cli, images, tmp_path, out):
    save_pictures(images, tmp_path / "photos" / "cats")
    options = ("--steps", 1, "--overwrite", "--out", tmp_path / out)
    code, _, said = cli("audit", alma.demo.MODEL, tmp_path / "photos", *options)
    assert code == 2 and "holds an input" in said and not list(tmp_path.rglob("run.json"))


def test_every_folder_that_is_passed_over_is_named(cli, images, tmp_path):
    save_pictures(images, tmp_path), save_pictures(images, tmp_path / ".thumbnails")
    assert cli("attack", alma.demo.MODEL, tmp_path, "--steps", 1, "--out", tmp_path / "run")[0] == 0
    samples = open_samples(tmp_path, DataOptions())
    assert len(samples) == 4
    assert {note.partition("left out: ")[2] for note in notes_of(samples)} == {
        ".thumbnails.",
        "run.",
    }


def test_attack_says_what_it_did_to_the_data_and_whose_results_these_are(images, tmp_path):
    save_pictures(images[:3, :, :20], tmp_path, ["a.png", "c.png", "d.png"])
    (tmp_path / "b.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    asked = {"size": 16, "channels": 1, "limit": 2, "skip_unreadable": True}
    with pytest.warns(UserWarning) as seen:
        found = alma.attack(alma.load(f"{MODELS}:grey"), tmp_path, steps=1, **asked)
    said = " ".join(str(warning.message) for warning in seen)
    assert "centre-cropped" in said and "grey" in said and "left out: b.png" in said
    assert found.names == ("a.png", "c.png") and {warning.filename for warning in seen} == {
        __file__
    }
    Image.new("RGB", (8, 8)).save(tmp_path / "plain.png")
    with warnings.catch_warnings(action="error"):
        alma.attack(nn.Identity(), tmp_path / "plain.png", steps=1)


def test_threads_each_get_their_own_result_and_leave_all_as_it_was(vae, images):
    vae.train()
    expected = [alma.attack(vae, images, eps, steps=6).damage for eps in (0.01, 0.05)]
    filters, state, found = list(warnings.filters), torch.get_rng_state(), {}

    def attack(number, eps):
        found[number] = alma.attack(vae, images, eps, steps=6).damage

    threads = [threading.Thread(target=attack, args=pair) for pair in enumerate((0.01, 0.05) * 2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert all(torch.equal(found[number], expected[number % 2]) for number in range(4))
    assert all(weight.requires_grad for weight in vae.parameters())
    assert all(m.training and not m._forward_hooks | m._forward_pre_hooks for m in vae.modules())
    assert warnings.filters == filters and torch.equal(torch.get_rng_state(), state)


_MODEL = """
from pathlib import Path
import torch
Path("ran").touch()
def make():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.Conv2d(2, 3, 1))
"""


@pytest.mark.slow
def test_a_defence_runs_no_code_unasked_and_stores_no_path_that_was_not_typed(
    cli, photos, images, tmp_path, monkeypatch
):
    home = tmp_path / "project"
    shutil.copytree(photos, home / "photos")
    (home / "model.py").write_text(_MODEL)
    monkeypatch.chdir(home)
    options = ("--size", 8, "--steps", 2, "--effort", "quick", "--out", "runs/defended")
    assert cli("defend", "model.py:make", "photos", *options)[0] == 0
    alma.audit(alma.load("model.py:make"), images, steps=1, out="runs/audit")
    for path in filter(Path.is_file, (home / "runs").rglob("*")):
        assert str(tmp_path).encode() not in path.read_bytes(), path
    monkeypatch.chdir(tmp_path)
    with pytest.raises(alma.AlmaError, match=r"would run .*model\.py:make.*base=.*run_code=True"):
        alma.load("project/runs/defended")
    assert not Path("ran").exists()
    asked = alma.load("project/runs/defended", run_code=True)
    given = alma.load("project/runs/defended", base="project/model.py:make")
    assert Path("ran").exists() and torch.equal(asked(images), given(images))


_BUILDS = """
import numpy as np, torch
class Outside(torch.nn.Module):
    def __init__(self, opaque):
        super().__init__()
        self.opaque, self.first = opaque, torch.nn.Identity()
        self.key = torch.randn(192, generator=torch.Generator().manual_seed(0)).sign()
    def forward(self, x):
        lock = (self.first(x) - 0.5).flatten(1) @ self.key / 192
        if self.opaque:
            lock = torch.from_numpy(np.floor(lock.detach().numpy() / 0.09)) .clamp(min=0) * 0.1
        return 0.5 + 0.01 * (x - 0.5) + 4 * lock.reshape(-1, 1, 1, 1)
def plain(): return Outside(False)
def opaque(): return Outside(True)
"""


@pytest.mark.parametrize("kind", [(), ("--universal",)])
def test_a_build_does_no_better_than_its_baselines_own_changes_allow(cli, tmp_path, kind):
    (tmp_path / "builds.py").write_text(_BUILDS)
    photos = save_pictures(torch.full((8, 3, 8, 8), 128 / 255), tmp_path / "photos")

    def audit(build, out, *more):
        options = ("--eps", 0.1, "--steps", 20, "--out", tmp_path / out, *kind, *more)
        assert cli("audit", f"{tmp_path}/builds.py:{build}", photos, *options)[0] == 0
        return summary_of(tmp_path / out)

    audit("plain", "old")
    stored = [load_file(path) for path in (tmp_path / "old").glob("perturbations/*")]
    delta = next(tensors["perturbation"] for tensors in stored if "perturbation" in tensors)
    model, clean = alma.load(f"{tmp_path}/builds.py:opaque"), torch.full_like(delta, 128 / 255)
    least = damage_of(model, clean, clean + delta).mean().item()
    audit("opaque", "new")
    summary = audit("opaque", "new", "--baseline", tmp_path / "old")
    assert summary["results"][0]["mean_damage"] >= least * (1 - 1e-5)
    assert all(change["low"] >= -1 for change in summary["baseline"]["changes"] if change["eps"])


@pytest.mark.slow
def test_a_run_that_measures_nothing_exits_with_4(cli, photos, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\nclass make(torch.nn.Module):\n def forward(self, x): return x * torch.nan"
    )
    given = (f"{tmp_path}/m.py:make", photos, "--steps", 2, "--out")
    code, _, said = cli("audit", *given, tmp_path / "run")
    assert code == 4 and "Nothing was measured" in said
    compared = ("--objectives", "output", "--distances", "l2", "--modes", "per-image")
    assert cli("compare", *given, tmp_path / "compared", *compared)[0] == 4


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_no_file_is_replaced_or_removed_while_it_is_mapped(tmp_path, monkeypatch):
    def as_on_windows(function, which):
        def checked(*paths, **options):
            if f"{paths[which]}\n" in Path("/proc/self/maps").read_text():
                raise PermissionError(f"{paths[which]} is mapped")
            return function(*paths, **options)

        return checked

    monkeypatch.setattr(Path, "replace", as_on_windows(Path.replace, 1))
    monkeypatch.setattr(Path, "unlink", as_on_windows(Path.unlink, 0))
    asked = {"steps": 2, "export_png": True, "out": tmp_path, "goal": Quality()}
    model, images = nn.Conv2d(3, 3, 1), torch.rand(2, 3, 8, 8)
    first = alma.audit(model, images, **asked)
    next(tmp_path.glob("png/*-attacked/*")).unlink()
    with pytest.warns(UserWarning, match="lost a file"):
        assert alma.audit(model, images, **asked).results == first.results


def test_a_batch_is_halved_where_cudnn_finds_no_engine(images):
    def forward(inner, x):
        if len(x) > 4 and x.requires_grad:
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return inner(x)

    model = Wrapped(nn.Conv2d(3, 3, 1), forward)
    assert alma.attack(model, images.repeat(2, 1, 1, 1), steps=2, batch_size=8).damage.all()
    assert not is_out_of_memory(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))


def test_hmc_differentiates_a_recurrent_decoder_without_cudnn():
    def as_cudnn(module, given):
        if torch.backends.cudnn.enabled and given[0].requires_grad and not module.training:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

    decoder = Wrapped(nn.GRU(2, 3, batch_first=True), lambda inner, z: inner(z)[0])
    decoder.inner.register_forward_pre_hook(as_cudnn)
    model, windows = (
        alma.Autoencoder(nn.Linear(3, 2), decoder, value_range=None),
        torch.rand(16, 4, 3),
    )
    assert alma.defend(model, windows, 0.1, method="hmc")(windows).isfinite().all()
    assert torch.backends.cudnn.enabled


def test_cuda_gets_deterministic_kernels_and_the_settings_come_back(monkeypatch):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with deterministic_kernels(torch.device("cuda")):
        assert settings() == (False, True, True)
    assert settings() == (True, False, False)


@pytest.mark.parametrize("has_tensor_cores", [False, True])
def test_a_gpus_layout_is_chosen_with_no_timing(monkeypatch, has_tensor_cores):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_tensor_cores)
    assert gains_from_channels_last(torch.device("cuda")) == has_tensor_cores


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_doubted_in_a_pytorch_whose_calls_cannot_be_followed(monkeypatch):
    assert script._can_patch()
    monkeypatch.setattr(script, "_can_patch", script._can_patch.__wrapped__)
    monkeypatch.setitem(script._NATIVE, torch._C.ScriptMethod, None)
    model = alma.Autoencoder(torch.jit.script(nn.Linear(4, 4)), value_range=None)
    assert [b.kind for b in alma.attack(model, ROWS, 0.1, steps=4).blockers] == ["opaque"]

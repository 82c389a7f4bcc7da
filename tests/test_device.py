"""Each kind of problem on the suite's `--device`, against the same on the CPU."""

import subprocess
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch

import alma
from alma.goals import FalseAlarm, Quality, Target
from tests.support import MODELS, ROOT, damage_of, summary_of

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def accelerator(device):
    if device.type == "cpu":
        pytest.skip("needs --device cuda or --device simulated")
    return device


@pytest.mark.slow
def test_this_file_passes_on_a_simulated_device(device):
    if device.type != "cpu" or torch.__version__ < "2.10":
        pytest.skip("the suite has another device, or PyTorch cannot simulate one")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "--device", "simulated"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and " passed, 1 skipped" in done.stdout, done.stdout


def small(middle=lambda z: z):
    """Return a linear autoencoder of 8×8 pictures that keeps each 2×2 block's mean."""
    halves = torch.nn.Conv2d(3, 3, 2, 2, bias=False), torch.nn.Upsample(scale_factor=2)
    halves[0].weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 2, 2) / 4
    model = torch.nn.Sequential(*halves)
    halves[0].register_forward_hook(lambda module, given, code: middle(code))
    return model


def nearest_code(z):
    codes = torch.linspace(0, 1, 24).to(z)[:, None].expand(-1, 3)
    return codes[torch.cdist(z.movedim(1, -1), codes).argmin(-1)].movedim(-1, 1)


PROBLEMS = {
    "smooth": (small, {}),
    "rounding": (lambda: small(lambda z: (32 * z).round() / 32), {}),
    "codebook": (lambda: small(nearest_code), {}),
    "l2": (small, {"norm": "l2"}),
    "universal": (small, {"universal": True}),
    "mask": (small, {"tolerance": torch.arange(8) % 2, "increment": 1 / 255}),
    "few pixels": (small, {"max_changed": 3}),
    "jpeg": (small, {"through": "jpeg:90", "goal": Quality()}),
    "target": (small, {"goal": Target(torch.zeros(3, 8, 8))}),
    "threshold": (small, {"goal": FalseAlarm(0.004)}),
}


@pytest.fixture
def tiny(images):
    return torch.nn.functional.avg_pool2d(images, 4)


@pytest.mark.parametrize("name", PROBLEMS)
def test_an_attack_does_as_well_as_on_the_cpu(accelerator, tiny, name):
    make, options = PROBLEMS[name]
    expected = alma.attack.__wrapped__(make(), tiny, steps=6, **options)
    found = alma.attack(make().to(accelerator), tiny.to(accelerator), steps=6, **options)
    assert found.adversarial.device.type == accelerator.type
    assert found.blockers == expected.blockers
    assert float(found.score.mean()) == pytest.approx(float(expected.score.mean()), rel=0.05)
    if "through" not in options:
        exact = damage_of(make(), tiny, found.adversarial.cpu())
        torch.testing.assert_close(found.damage.cpu(), exact, rtol=1e-4, atol=1e-6)


def test_an_audit_finds_the_known_worst_case(accelerator, tiny):
    # Each of the 192 outputs is a mean of inputs, and so can move by eps at most.
    summary = alma.audit(small(), 0.25 + tiny / 2, 0.03, steps=40).summary
    assert summary.origin.device != "cpu" and summary.trusted
    assert summary.headline.mean_damage == pytest.approx(0.03 * 192**0.5, rel=0.02)
    assert summary.headline.blame and not summary.headline.blame_note


@contextmanager
def counting_waits(device):
    """Yield a function that counts the times so far that the host has waited for `device`."""
    if device.type != "cuda":
        from tests.simulated import waits

        yield waits.total
        return
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: len(seen)
        finally:
            torch.cuda.set_sync_debug_mode("default")


STEPPED = {
    "smooth": PROBLEMS["smooth"],
    "rounding": PROBLEMS["rounding"],
    "mask": PROBLEMS["mask"],
    "sampling": (lambda: small(lambda z: z + 0.01 * torch.randn_like(z)), {}),
    "threshold": (small, {"goal": FalseAlarm(1.0)}),
}


@pytest.mark.parametrize("name", STEPPED)
def test_a_step_does_not_wait_for_the_device(accelerator, tiny, name):
    (make, options), counts = STEPPED[name], []
    model = make()
    with counting_waits(accelerator) as waits:
        model.register_forward_pre_hook(lambda _, given: counts.append((len(given[0]), waits())))
        alma.attack(model, tiny.repeat(2, 1, 1, 1), steps=30, **options)
    whole = torch.tensor([count for rows, count in counts if rows == 8])
    # Between two runs of steps, and now and then for a threshold, the host may look.
    assert len(whole) > 20 and (whole.diff() == 0).float().mean() > 0.6


def test_a_sampling_model_resumes_on_another_device(accelerator, tiny, tmp_path):
    def audit(on):
        model = small(lambda z: z + 0.05 * torch.randn_like(z)).to(on)
        return alma.audit.__wrapped__(model, tiny, 0.03, steps=5, goal=Quality(), out=tmp_path)

    first, (shard,) = audit(accelerator), tmp_path.glob("perturbations/*")
    written = shard.stat().st_mtime_ns
    assert audit("cpu").results == first.results and shard.stat().st_mtime_ns == written


def test_a_model_that_runs_only_on_the_cpu_is_audited_there(
    accelerator, cli, photos, tmp_path, monkeypatch
):
    monkeypatch.setattr("alma.cli.options.best_device", lambda: accelerator.type)
    command = ("audit", f"{MODELS}:on_the_cpu_only", photos, "--size", 8, "--steps", 2)
    code, _, said = cli(*command, "--out", tmp_path)
    assert code == 0 and "CPU is used" in said and summary_of(tmp_path)["origin"]["device"] == "cpu"
    code, _, said = cli(*command, "--device", accelerator.type, "--out", tmp_path)
    assert code == 2 and "--device cpu" in said and "shape" not in said

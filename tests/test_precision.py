"""Scores are in full float32, whatever the program has allowed, and its settings come back."""

import multiprocessing

import pytest
import torch
from torch import backends, nn

import alma
from alma.model.precision import full_precision

SETTINGS = [
    "pass",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.cuda.matmul.allow_tf32 = True; backends.mkldnn.matmul.fp32_precision = 'bf16'",
]
OLD = [
    "backends.cudnn.allow_tf32",
    "backends.cuda.matmul.allow_tf32",
    "torch.get_float32_matmul_precision()",
]
NEW = [
    f"backends.{name}.fp32_precision"
    for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
]
pytestmark = pytest.mark.skipif(not hasattr(backends, "fp32_precision"), reason="before torch 2.9")


def read(switches):
    def one(switch):
        try:
            return eval(switch)
        except RuntimeError:
            return "contradicted"

    return [one(switch) for switch in switches]


def around_full_precision(setting):
    exec(setting)
    before = read(OLD + NEW)
    with pytest.raises(KeyError), full_precision(torch.device("cuda")):
        inside = read(OLD), read(NEW)
        raise KeyError
    return before, inside, read(OLD + NEW)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("setting", SETTINGS)
def test_old_and_new_switches_go_off_and_come_back(setting):
    with multiprocessing.get_context("fork").Pool(1) as fresh:  # the switches are the process's
        before, (old, new), after = fresh.apply(around_full_precision, (setting,))
    assert set(new) <= {"none", "ieee"} and after == before
    assert "fp32_precision" in setting or old == [False, False, "highest"]


def test_a_score_is_exact_where_the_program_allows_coarse_products(device):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)).to(device)
    rows = torch.rand(64, 256, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        result = alma.attack(model, rows, 0.01, steps=2)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    exact = (model.double()(result.adversarial.double()) - model(rows.double())).norm(dim=1)
    torch.testing.assert_close(result.damage.double(), exact, rtol=1e-4, atol=0)

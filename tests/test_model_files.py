"""Model files and checkpoints as people write them. Each remedy that an error names is applied."""

import collections
import pathlib
import pickle
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization

import alma
from alma.model.weights.checkpoints import load_weights, read_checkpoint
from tests.support import summary_of

pytestmark = pytest.mark.filterwarnings("ignore")
_START = "import argparse, sys, torch, alma\nfrom torch import nn\n"
_MAKE = "def make(): return nn.Conv2d(3, 3, 1)\n"


@pytest.fixture
def audit(cli, photos, tmp_path):
    """Audit the `make` of a file with some source."""

    def run(source, *options):
        (tmp_path / "model.py").write_text(_START + source)
        quick = ("--limit", 2, "--steps", 2, "--out", tmp_path / "run", "--overwrite")
        return cli("audit", tmp_path / "model.py:make", photos, *quick, *options)

    return run


@pytest.mark.parametrize(
    "source",
    [
        "sys.exit(0)",
        "raise SystemExit",
        "def make(): sys.exit(0)",
        "p = argparse.ArgumentParser(); p.add_argument('data'); p.parse_args()",
        "class make(nn.Module):\n def forward(self, x): sys.exit(0)",
    ],
)
def test_an_exit_does_not_pass_the_gate(audit, source):
    code, _, errors = audit(source, "--fail-above", 1)
    assert code == 2 and "tried to exit" in errors


def test_a_model_file_sees_none_of_our_arguments(audit, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["alma", "audit", "--steps", "2"])
    script = 'argparse.ArgumentParser().parse_args()\nif __name__ == "__main__": sys.exit(0)\n'
    assert audit(script + _MAKE)[0] == 0
    assert sys.argv == ["alma", "audit", "--steps", "2"]


@pytest.mark.parametrize(
    "option", ["--mean=nan", "--mean=1e300", "--std=0", "--std=inf", "--value-range=0,nan"]
)
def test_a_senseless_normalisation_names_its_option(audit, option):
    code, _, errors = audit(_MAKE, option)
    assert code == 2 and option.partition("=")[0] in errors


@pytest.mark.parametrize(
    "built",
    [
        "nn.Sequential(nn.LazyConv2d(2, 1), nn.LazyBatchNorm2d(), nn.LazyConv2d(3, 1))",
        "nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 3, 1)).to('meta')",
    ],
)
def test_layers_without_weights_take_them_from_a_checkpoint(audit, built, tmp_path, images):
    plain = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 3, 1)).eval()
    compiled = {f"_orig_mod.{name}": value for name, value in plain.state_dict().items()}
    torch.save(compiled, weights := tmp_path / "weights.pt")
    assert "--weights" in "".join(audit(f"def make(): return {built}")[1:])
    assert audit(f"def make(): return {built}", "--weights", weights)[0] == 0
    assert not summary_of(tmp_path / "run")["warnings"]
    loaded = alma.load(tmp_path / "model.py:make", weights=weights)
    torch.testing.assert_close(loaded(images), plain(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layers", "given", "shape"),
    [
        ("nn.Linear(784, 4), nn.Linear(4, 784)", (), [1, 28, 28]),
        ("nn.Conv2d(3, 3, 1), nn.Flatten(), nn.Linear(1200, 1200)", (), [3, 20, 20]),
        ("nn.Conv2d(1, 1, 1)", ("--channels", 3), [1, 32, 32]),
    ],
)
def test_the_size_that_an_error_names_works(audit, layers, given, shape, tmp_path):
    source = f"def make(): return nn.Sequential({layers})"
    code, _, errors = audit(source, *given)
    assert code == 2
    flags = re.search(r"It runs with (.*)\.", errors)[1].split()
    assert audit(source, *given, *flags)[0] == 0
    assert summary_of(tmp_path / "run")["input_shape"] == shape


def test_the_remedies_for_an_unclear_model_work(images):
    halves = nn.ModuleDict({"down": nn.Conv2d(3, 2, 1), "up": nn.Conv2d(2, 3, 1)})
    with pytest.raises(alma.AlmaError, match=r"encoder=\.\.\., decoder="):
        alma.attack(halves, images, steps=1)
    named = alma.Autoencoder(encoder=halves.down, decoder=halves.up)
    assert alma.attack(named, images, steps=1).mean_damage > 0


@pytest.mark.parametrize("kind", ["TorchScript", "exported"])
def test_a_saved_program_is_called_one_and_loads_as_the_error_says(kind, audit, tmp_path, images):
    path, model = tmp_path / "program.pt2", nn.Conv2d(3, 3, 1)
    if kind == "TorchScript":
        torch.jit.script(model).save(path)
    else:
        torch.export.save(torch.export.export(model, (images[:2],)), path)
    with pytest.raises(alma.AlmaError, match=f"is an? {kind} program") as raised:
        alma.load(path)
    call = re.search(r"return (\S+) from a function", str(raised.value))[1]
    assert audit(f"path = {str(path)!r}\ndef make(): return {call}")[0] == 0


_PLAIN = st.recursive(
    st.text(max_size=300) | st.integers(-(2**70), 2**70) | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@pytest.mark.slow
@given(extra=_PLAIN, protocol=st.integers(2, 5), zipped=st.booleans())
def test_any_pickle_protocol_gives_back_what_was_saved(tmp_path_factory, extra, protocol, zipped):
    path, state = tmp_path_factory.getbasetemp() / "any.pt", nn.BatchNorm1d(2).state_dict()
    content = {"state_dict": state, "extra": extra, "again": extra, "best": np.float32(0.25)}
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    read = read_checkpoint(path)
    torch.testing.assert_close(read["state_dict"], state)
    assert (read["extra"], read["again"], read["best"]) == (extra, extra, 0.25)


@pytest.mark.parametrize("protocol", [2, 4])
def test_arrays_and_paths_beside_the_weights_do_no_harm(protocol, tmp_path):
    saved, own = nn.Linear(2, 2), nn.Linear(2, 2)
    beside = {"losses": np.arange(3.0), "epoch": np.int64(3), "out": pathlib.Path("runs")}
    torch.save({"model": saved.state_dict(), **beside}, tmp_path / "w", pickle_protocol=protocol)
    load_weights(own, tmp_path / "w")
    torch.testing.assert_close(own.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (SimpleNamespace(), r"pickled types\.SimpleNamespace"),
        (collections.deque(), r"pickled collections\.deque"),
        ({1}, "ADDITEMS, of pickle protocol 4"),
    ],
)
def test_what_a_newer_pickle_cannot_safely_hold_is_named(extra, cause, tmp_path):
    torch.save({"extra": extra}, tmp_path / "w", pickle_protocol=pickle.DEFAULT_PROTOCOL)
    with pytest.raises(alma.AlmaError, match=cause):
        read_checkpoint(tmp_path / "w")


def test_the_weights_of_an_int8_model_load_into_one(tmp_path):
    def quantised():
        layers = quantization.QuantStub(), nn.Conv1d(2, 2, 1), nn.Linear(4, 4)
        model = nn.Sequential(*layers, quantization.DeQuantStub())
        model.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)(torch.rand(8, 2, 4))
        return quantization.convert(model)

    saved, own, inputs = quantised(), quantised(), torch.rand(3, 2, 4)
    torch.save(saved.state_dict(), tmp_path / "w")
    load_weights(own, tmp_path / "w")
    assert torch.equal(own(inputs), saved(inputs))
    assert alma.attack(own, inputs, 0.1, steps=3).mean_damage > 0

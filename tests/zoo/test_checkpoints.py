"""Weight files load whatever wrapped them, and never run code."""

import argparse
import json
import os
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from alma.errors import AlmaError
from alma.model.weights.checkpoints import load_weights, read_checkpoint

WEIGHTS = {"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([5.0])}


def prefixed(prefix):
    return {prefix + name: value for name, value in WEIGHTS.items()}


def save_old_format(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def loaded_output(path):
    module = nn.Linear(2, 1)
    load_weights(module, path)
    return module(torch.ones(2)).item()


@pytest.mark.parametrize("save", [save_file, torch.save, save_old_format])
def test_each_format_is_known_by_its_contents_and_refused_when_truncated(save, tmp_path):
    save(WEIGHTS, tmp_path / "weights")
    assert loaded_output(tmp_path / "weights") == 10
    content = (tmp_path / "weights").read_bytes()
    for length in (0, 5, len(content) // 2, len(content) - 3):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(AlmaError, match="truncated"):
            read_checkpoint(tmp_path / "cut")


@pytest.mark.parametrize(
    "content",
    [
        prefixed("module."),
        prefixed("model._orig_mod.module."),
        {"state_dict": prefixed("model."), "epoch": 3},
        {"model_state_dict": WEIGHTS, "loss": torch.tensor(0.1)},
        {"model": {"state_dict": WEIGHTS}, "args": argparse.Namespace(rate=0.1)},
        prefixed("net."),
        {"state_dict": prefixed("autoencoder.") | {"loss.scale": torch.ones(1)}},
        {"generator": prefixed("module."), "critic": {"0.weight": torch.ones(3)}},
        {"ae_state_dict": WEIGHTS, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
        WEIGHTS | {"epoch": 3},
        (WEIGHTS, 3),
        {"state_dict": WEIGHTS, "ema": {name: 2 * value for name, value in WEIGHTS.items()}},
    ],
)
def test_nesting_and_prefixes_are_seen_through(content, tmp_path):
    torch.save(content, tmp_path / "weights.pt")
    assert loaded_output(tmp_path / "weights.pt") == 10


def test_halves_that_were_saved_apart_and_a_network_saved_without_its_holder_load(tmp_path):
    halves = nn.ModuleDict({"encoder": nn.Linear(2, 1), "decoder": nn.Linear(2, 1)})
    doubled = {name: 2 * value for name, value in WEIGHTS.items()}
    beside = {"loss": torch.ones(()), "adam": {"state": {0: {"step": torch.ones(())}}}}
    saved = {"encoder_state_dict": prefixed("module."), "decoder": doubled, **beside}
    torch.save(saved, tmp_path / "a.pt")
    load_weights(halves, tmp_path / "a.pt")
    assert [half(torch.ones(2)).item() for half in halves.values()] == [10, 20]
    holder = nn.ModuleDict({"network": nn.Linear(2, 1)})
    torch.save(WEIGHTS, tmp_path / "a.pt")
    load_weights(holder, tmp_path / "a.pt")
    assert holder["network"](torch.ones(2)).item() == 10


def test_of_two_sets_that_fit_one_must_be_named(tmp_path):
    doubled = {f"teacher.{name}": 2 * value for name, value in WEIGHTS.items()}
    torch.save(prefixed("student.") | doubled, tmp_path / "a.pt")
    with pytest.raises(AlmaError, match=r"student, teacher.*a\.pt:student"):
        loaded_output(tmp_path / "a.pt")
    assert loaded_output(tmp_path / "a.pt:teacher") == 20


def test_shards_their_folder_and_numpy_arrays_load(tmp_path):
    for name, value in WEIGHTS.items():
        save_file({name: value}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in WEIGHTS}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    np.savez(tmp_path / "a.npz", **WEIGHTS)
    for source in ("model.safetensors.index.json", ".", "a.npz"):
        assert loaded_output(tmp_path / source) == 10


def test_a_prefix_that_is_the_modules_own_is_kept(tmp_path):
    module = nn.ModuleDict({"model": nn.Linear(2, 1)})
    torch.save(prefixed("module.model."), tmp_path / "weights.pt")
    load_weights(module, tmp_path / "weights.pt")
    assert module["model"](torch.ones(2)).item() == 10


def test_lightning_callback_class_needs_no_lightning(tmp_path, monkeypatch):
    home = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": home})
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", home):
            patch.setitem(sys.modules, name, types.SimpleNamespace(ModelCheckpoint=callback))
        torch.save({"state_dict": prefixed("model."), "callbacks": {callback: {}}}, tmp_path / "w")
    assert loaded_output(tmp_path / "w") == 10


@pytest.mark.parametrize("save", [torch.save, save_old_format])
def test_pickled_call_is_named_and_not_made(save, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    save({"state_dict": WEIGHTS, "extra": MakesAFolder()}, tmp_path / "weights.pt")
    with pytest.raises(AlmaError, match=r"pickled os\.makedirs"):
        read_checkpoint(tmp_path / "weights.pt")
    assert not (tmp_path / "made").exists()


def test_the_callers_list_of_safe_classes_is_left_as_it_was(tmp_path):
    torch.save(WEIGHTS, tmp_path / "weights.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        read_checkpoint(tmp_path / "weights.pt")
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": WEIGHTS["weight"]}, "missing: bias"),
        (WEIGHTS | {"gain": torch.ones(1)}, "unexpected: gain"),
        (WEIGHTS | {"bias": torch.ones(4)}, r"bias is \[4\] and should be \[1\]"),
        ({"epoch": 3}, r"no weights among its entries \(epoch\)"),
        (torch.ones(2), "holds a Tensor"),
        (nn.Linear(2, 1), r"pickled torch\.nn\.modules\.linear\.Linear"),
    ],
)
def test_weights_that_do_not_fit_are_explained_and_change_nothing(content, message, tmp_path):
    module = nn.Linear(2, 1)
    before = module.weight.clone()
    torch.save(content, tmp_path / "weights.pt")
    with pytest.raises(AlmaError, match=message):
        load_weights(module, tmp_path / "weights.pt")
    assert torch.equal(module.weight, before)

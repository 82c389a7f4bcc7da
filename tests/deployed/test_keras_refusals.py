"""No code from a Keras file runs, and a file that cannot be read says why, and what to do."""

import json
import re
import sys
import textwrap
import zipfile

import h5py
import numpy as np
import pytest
import torch

import alma
from alma.deployed.keras.backend import keras_on_torch
from alma.errors import AlmaError
from tests.deployed.keras_files import (
    dense_file,
    drawn,
    functional,
    layer,
    on,
    output_of,
    sequential,
    write_h5,
)

keras = keras_on_torch()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
KERNEL = "model_weights/only/only/param_0:0"
ONES = np.ones((1, 3), "float32")


def refusal_of(path):
    with pytest.raises(AlmaError) as caught:
        alma.load(path)
    return str(caught.value)


def factory_from(message, folder, layers=""):
    """Write the factory that a message shows, and return its name."""
    code = textwrap.dedent("\n".join(re.findall(r"^  .*", message, re.MULTILINE)))
    (folder / "model.py").write_text(code.replace("model = ...", f"model = {layers}"))
    return f"{folder / 'model.py'}:make"


@pytest.fixture
def small():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, use_bias=False)])
    model.set_weights([2 * np.eye(3)])
    return model


@pytest.mark.parametrize(
    ("kind", "config", "saved_by", "words"),
    [
        ("Sampling", {}, {}, "custom layer"),
        ("TorchModuleWrapper", {}, {}, "custom layer"),
        ("Activation", {"activation": "mine"}, {}, "custom activation 'mine'"),
        ("Activation", {"activation": "gelu"}, {"version": "2.2.4"}, "custom activation 'gelu'"),
        ("Dense", {"units": {"class_name": "Popen", "config": {}}}, {}, "class 'Popen'"),
        ("Dense", {"units": 3, "novelty": 1}, {}, "novelty"),
        ("Dense", {"units": 3, "dtype": "int8_from_float32"}, {}, "int8"),
        ("LSTM", {"units": 3, "stateful": True}, {}, "stateful"),
        ("LSTM", {"units": 3, "time_major": True}, {}, "time_major"),
        ("BatchNormalization", {"axis": [1, 2]}, {}, "several axes"),
        ("Conv2D", {"filters": 1, "kernel_size": 3}, {"backend": "theano"}, "Theano"),
        ("UpSampling2D", {"interpolation": "bilinear"}, {"version": "2.2.4-tf"}, "bilinear"),
        ("Masking", {}, {"version": "3.0.0"}, "masks"),
    ],
)
def test_a_layer_whose_meaning_is_not_known_is_named(tmp_path, kind, config, saved_by, words):
    model = sequential([4, 4, 1], layer(kind, "odd", **config))
    message = refusal_of(write_h5(tmp_path / "m.h5", model, {}, **saved_by))
    assert f"'odd' ({kind})" in message and words in message and "model.py:make" in message


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (layer("Dropout", "d", on("x", training=True), rate=0.5), "training=True"),
        (layer("TFOpLambda", "d", ["x", 0, 0, {}], function="io.read_file"), "io.read_file"),
        (layer("Dense", "d", on("d"), units=3), "no layer gives the input of 'd'"),
    ],
)
def test_a_call_that_cannot_be_made_is_named(tmp_path, entry, words):
    assert words in refusal_of(write_h5(tmp_path / "m.h5", functional([3], entry), {}))


def test_a_module_that_a_config_names_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_a_file.py").write_text("class Dense: ...")
    monkeypatch.syspath_prepend(tmp_path)
    foreign = {"module": "named_by_a_file", "class_name": "Dense", "config": {"units": 3}}
    path, (kernel, bias) = dense_file(tmp_path / "a.h5", kernel_initializer=foreign)
    np.testing.assert_allclose(output_of(path, ONES), ONES @ kernel + bias, rtol=1e-5)
    assert "custom" in refusal_of(write_h5(tmp_path / "b.h5", sequential([3], foreign), {}))
    assert "named_by_a_file" not in sys.modules


def test_a_lambda_is_refused_with_a_factory_that_works(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")  # so that what the factory sets is undone
    doubling = keras.layers.Lambda(lambda values: 2 * values, output_shape=(3,), name="doubling")
    keras.Sequential([keras.Input((3,)), doubling]).save(tmp_path / "m.keras")
    message = refusal_of(tmp_path / "m.keras")
    assert "'doubling' (Lambda)" in message
    assert alma.load(factory_from(message, tmp_path))(torch.ones(1, 3)).tolist() == [[2, 2, 2]]


def test_weights_alone_are_refused_with_a_factory_that_works(tmp_path, small, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    small.save_weights(tmp_path / "m.weights.h5")
    message = refusal_of(tmp_path / "m.weights.h5")
    layers = "keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, use_bias=False)])"
    model = alma.load(factory_from(message, tmp_path, layers))
    assert model(torch.ones(1, 3)).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_weights_are_never_fetched_from_another_file(tmp_path, way):
    path, (kernel, _) = dense_file(tmp_path / "m.h5")
    other, raw = str(dense_file(tmp_path / "other.h5")[0]), tmp_path / "raw"
    raw.write_bytes(kernel.tobytes())
    with h5py.File(path, "a") as file:
        del file[KERNEL]
        if way == "link":
            file[KERNEL] = h5py.ExternalLink(other, KERNEL)
        elif way == "storage":
            file.create_dataset(KERNEL, (3, 3), "float32", external=[(str(raw), 0, 36)])
        else:
            layout = h5py.VirtualLayout((3, 3), "float32")
            layout[:] = h5py.VirtualSource(other, KERNEL, (3, 3))
            file.create_virtual_dataset(KERNEL, layout)
    assert "follows none" in refusal_of(path)


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_truncated_file_is_called_so(tmp_path, small, name, share):
    path = tmp_path / name
    small.save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert "truncated" in refusal_of(path)


@pytest.mark.parametrize(
    "entry", [layer("Dense", "d", units=10**12), layer("RepeatVector", "r", n=10**12)]
)
def test_a_huge_layer_is_refused_before_it_is_made(tmp_path, entry):
    assert "2 GiB" in refusal_of(write_h5(tmp_path / "m.h5", sequential([3], entry), {}))


@pytest.mark.parametrize(
    ("shape", "words"),
    [((10**6, 10**6), "2 GiB"), ((3, 3), "holds no numbers"), ((3, 4), "needs weights of shapes")],
)
def test_an_array_that_is_only_declared_is_not_read(tmp_path, shape, words):
    path, _ = dense_file(tmp_path / "m.h5")
    with h5py.File(path, "a") as file:
        del file[KERNEL]
        file.create_dataset(KERNEL, shape, "float32")
    assert words in refusal_of(path)


@pytest.mark.parametrize(
    ("member", "size", "words"),
    [("model.weights.h5", 2**25, "unpacks from"), ("model.weights.npz", 1, "pickles")],
)
def test_an_archive_is_checked_before_it_is_unpacked(tmp_path, member, size, words):
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("metadata.json", json.dumps({"keras_version": "3.0.0"}))
        archive.writestr(member, bytes(size))
    assert words in refusal_of(tmp_path / "m.keras")


def test_a_missing_weight_is_not_left_at_zero(tmp_path):
    model = sequential([3], layer("Dense", "d", units=3))
    path = write_h5(tmp_path / "m.h5", model, {"d": drawn((3, 3))})
    assert "'d' needs weights" in refusal_of(path)


def test_a_file_needs_the_torch_back_end(tmp_path, monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    assert "KERAS_BACKEND=torch" in refusal_of(dense_file(tmp_path / "m.h5")[0])

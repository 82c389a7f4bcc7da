"""A valid file that alma does not read is named by its kind, and a whole sound is read whole."""

import pickle
import struct
import zipfile

import numpy as np
import pytest
import scipy.io
import soundfile
import torch
from PIL import Image

import alma
from alma.data import DataOptions, open_samples

TONE = (np.sin(np.arange(10_000) / 9) * 2**14).astype(np.int16)


def archive(*names):
    def write(path):
        with zipfile.ZipFile(path, "w") as file:
            for name in names:
                file.writestr(name, "{}")

    return write


def beginning(content):
    return lambda path: path.write_bytes(content + bytes(64))


# The beginnings are those of each format's specification.
HDF5, HEIC = beginning(b"\x89HDF\r\n\x1a\n"), beginning(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
DATA = {
    "a.h5": (HDF5, "HDF5"),
    "a.mat": (lambda path: scipy.io.savemat(path, {"x": np.eye(3)}), "MATLAB"),
    "a.pt": (lambda path: torch.save(torch.eye(3), path), "PyTorch file"),
    "a.pkl": (lambda path: path.write_bytes(pickle.dumps(np.eye(3))), "pickle"),
    "a.json": (lambda path: path.write_text('[{"a": 1}]'), "JSON"),
    "a.svg": (lambda path: path.write_text("<svg></svg>"), "SVG"),
    "a.ogg": (lambda path: soundfile.write(path, TONE, 16000), "ogg"),
    "a.pdf": (lambda path: Image.new("RGB", (4, 4)).save(path), "pdf|PDF"),
    "a.pcx": (lambda path: Image.new("RGB", (4, 4)).save(path), "pcx"),
    "a.heic": (HEIC, "image/heic"),
    "a.jpg": (HEIC, "image/heic"),
    "a.csv": (HDF5, "HDF5"),
    "a.parquet": (HDF5, "HDF5"),
    "a.npy": (HDF5, "HDF5"),
    "a.wav": (HDF5, "HDF5"),
    "a.xls": (lambda path: path.write_text("<html><table>"), "HTML"),
    "a.zip": (archive("a.png", "b.png"), "zip archive"),
}
MODELS = {
    "a.onnx": (beginning(b"\x08\x07\x12\x07pytorch"), "ONNX"),
    "a.gguf": (beginning(b"GGUF\3\0\0\0"), "GGUF"),
    "a.joblib": (lambda path: path.write_bytes(pickle.dumps({"a": range(3)})), "pickle"),
    "a.png": (lambda path: Image.new("RGB", (4, 4)).save(path), "image/png"),
}


@pytest.mark.parametrize("name", DATA)
def test_data_of_another_kind_is_named(tmp_path, name):
    DATA[name][0](tmp_path / name)
    with pytest.raises(alma.AlmaError) as refusal:
        open_samples(tmp_path / name, DataOptions())
    assert_names(refusal, tmp_path / name, DATA[name][1])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_another_kind_is_named(tmp_path, name):
    MODELS[name][0](tmp_path / name)
    with pytest.raises(alma.AlmaError) as refusal:
        alma.load(tmp_path / name)
    assert_names(refusal, tmp_path / name, MODELS[name][1])


def assert_names(refusal, path, kind):
    said = str(refusal.value).replace(str(path), "")
    assert any(word in said for word in kind.split("|")), said
    assert "truncated" not in said and "damaged" not in said


def miscounted(path, changes):
    soundfile.write(path, TONE, 16000)
    content = bytearray(path.read_bytes())
    for place, count in changes.items():
        content[place : place + 4] = struct.pack(">I" if path.suffix == ".flac" else "<I", count)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(("a.flac", {22: count}) for count in (0, 5000, 20_000)),
        *(("a.wav", {40: count}) for count in (0, 10_000, 20_044, 40_000)),
        *(("a.wav", {4: whole, 40: count}) for whole, count in ((0, 0), (36, 0), (20_044, 20_008))),
        ("a.wav", {4: 2**32 - 1, 40: 2**32 - 1}),
    ],
)
def test_a_whole_sound_whose_header_miscounts_gives_all_its_samples(tmp_path, name, changes):
    samples = open_samples(miscounted(tmp_path / name, changes), DataOptions())
    assert np.array_equal(samples.take([0])[0, 0].numpy(), TONE / 2**15)


@pytest.mark.parametrize("tail", [b"LIST\x08\0\0\0INFOabcd", b"TAG" + bytes(125)])
def test_tags_after_a_sound_are_no_samples(tmp_path, tail):
    path = miscounted(tmp_path / "a.wav", {})
    path.write_bytes(path.read_bytes() + tail)
    assert open_samples(path, DataOptions()).shape == (1, len(TONE))

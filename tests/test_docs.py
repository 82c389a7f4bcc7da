"""The examples in the README and the docs, run as written but with fewer steps."""

import re
import shlex
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import typer

import alma
from alma.cli import COMMANDS, app_with
from alma.search.settings import EFFORTS
from tests.support import ROOT, save_pictures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*-->\n)?```(sh|python)\n((?s:.*?))```")
MODEL = """
from collections import OrderedDict
import torch
from torch import nn

def make_model():
    encoder, decoder = (kind(3, 3, 8, 8, bias=False) for kind in (nn.Conv2d, nn.ConvTranspose2d))
    blocks = torch.eye(3)[..., None, None].repeat(1, 1, 8, 8)  # it keeps each block's mean colour
    encoder.weight.data, decoder.weight.data = blocks / 64, blocks
    return nn.Sequential(OrderedDict(encoder=encoder, quantiser=nn.Identity(), decoder=decoder))

class Round(nn.Module):
    def forward(self, latent):
        return (16 * latent).round() / 16

class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.quantiser, self.decoder = make_model()[0], Round(), make_model()[2]

    def forward(self, images):
        code = self.quantiser(self.encoder(images))
        return {"x_hat": self.decoder(code), "likelihoods": {"y": (-1 - code.abs()).exp()}}

make_codec = Codec

def make_detector():
    return nn.Sequential(nn.Linear(20, 4), nn.Linear(4, 20))
"""


def write_deployed_files():
    from model import make_detector

    from alma.deployed.keras.backend import keras_on_torch

    torch.onnx.export(make_detector().eval(), (torch.zeros(1, 20),), "detector.onnx", dynamo=False)
    keras = keras_on_torch()
    layers = [keras.Input((20,)), keras.layers.Dense(4), keras.layers.Dense(20)]
    keras.Sequential(layers).save("detector.keras")


def write_logs(names):
    draws = np.random.default_rng(0)
    log = pd.DataFrame(draws.normal(0, 2, (48, 20)), columns=names)
    log.assign(incident=np.arange(48) // 12).to_csv("log.csv", index=False)
    pd.DataFrame(draws.normal(0, 0.5, (200, 20)), columns=names).to_csv("normal.csv", index=False)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words[words.index("alma") + 1 :] for words in lines if "alma" in words]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, cli, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    monkeypatch.setitem(EFFORTS, "standard", 30)
    (tmp_path / "model.py").write_text(MODEL)
    readings, names = np.random.default_rng(0).normal(size=(6, 20)), list(map(chr, range(97, 117)))
    np.save("readings.npy", readings)
    np.savetxt("readings.csv", readings, delimiter=",", header=",".join(names), comments="")
    (tmp_path / "columns.csv").write_text("\n".join(["column", *names]))
    if "log.csv" in page.read_text():
        write_logs(names)
    save_pictures(images[:1].flip(1), tmp_path, ["target.png"])
    save_pictures(images, tmp_path / "photos")
    if "detector.onnx" in page.read_text():
        write_deployed_files()
    known = typer.main.get_command(app_with(COMMANDS)).commands
    for skipped, language, block in BLOCK.findall(page.read_text()):
        if language == "python" and not skipped:
            exec(block.replace("steps=1000", "steps=2"), {})
        for words in commands(block) if language == "sh" else ():
            flags = {flag for p in known[words[0]].params for flag in (*p.opts, *p.secondary_opts)}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags
            if not skipped:
                short = ["--steps", 2] if words[0] in ("train", "defend", "compare") else []
                assert cli(*words, *short)[0] == 0, words
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_manual_lists_the_public_names():
    listed = re.search(
        r"The public names are(.*?)with the", (ROOT / "docs/auditing.md").read_text(), re.S
    )
    assert set(re.findall(r"`(\w+)`", listed[1])) == set(alma.__all__)

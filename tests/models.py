"""Factories that the command-line tests name as `models.py:factory`."""

import atexit
import os
import time
from pathlib import Path

import torch
from torch import nn

import alma
from alma import demo


class Altered(nn.Module):
    def __init__(self, middle=lambda z: z, last=lambda images, output: output):
        super().__init__()
        self.vae, self.middle, self.last = alma.load(demo.MODEL).module, middle, last

    def forward(self, images):
        code = self.middle(self.vae.fc1(self.vae.encoder(images)))
        return self.last(images, self.vae.decode(code))


def codec():
    return Altered(lambda z: torch.round(4 * z) / 4)


def chatty():
    print("building")
    return Altered(lambda z: print("running") or z)


def slow():
    """Takes long enough to be killed midway."""
    return Altered(lambda z: time.sleep(0.004) or z)


def dies_on_second_worker():
    """Dies once the folder that DIE names holds a finished batch."""

    def middle(z):
        dies = os.environ.get("DIE") and os.environ["RANK"] == "1"
        if dies and any(Path(os.environ["DIE"]).glob("perturbations/*.safetensors")):
            os.kill(os.getpid(), 9)
        return z

    return Altered(middle)


def outlives_the_report():
    """Notes, as its process ends, whether the report had been written by then."""
    out = Path(os.environ["OUT"])
    seen = out.with_name(f"seen-by-{os.environ['RANK']}")
    atexit.register(lambda: seen.write_text(str((out / "report.html").exists())))
    return slow()


def waits():
    """Stays in its first attack until the file that WAIT_FOR names exists."""

    def middle(z):
        while z.requires_grad and not Path(os.environ["WAIT_FOR"]).exists():
            time.sleep(0.02)
        return z

    return Altered(middle)


def nan_on_bright():
    def last(images, output):
        return output.where(images.mean((1, 2, 3), keepdim=True) < 0.9, torch.nan)

    return Altered(last=last)


def detector():
    return nn.Sequential(nn.Linear(40, 6), nn.Tanh(), nn.Linear(6, 40))


def grey():
    return nn.Sequential(nn.Conv2d(1, 2, 4, 2, 1), nn.ConvTranspose2d(2, 1, 4, 2, 1))


def convolutional():
    """Takes pictures of any size."""
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.Tanh(), nn.Conv2d(6, 2, 3, padding=1))
    return alma.Autoencoder(encoder, nn.Conv2d(2, 3, 1))


def on_the_cpu_only():
    model, gain = nn.Sequential(nn.Conv2d(3, 3, 1)), torch.ones(3, 1, 1)  # no .to() moves this
    model.register_forward_hook(lambda module, given, output: output * gain)
    return model


def broken():
    raise KeyError("config")

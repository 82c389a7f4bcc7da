"""Three trained models that no setting of the search may be tuned on. Only report on them.

`python -m benchmarks.unseen` trains them again, into `weights/`. The picture models learn from the
demo's training photographs, and are attacked on its other two.
"""

import math
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from alma import demo
from alma.data import DataOptions
from alma.data.image.pictures import open_pictures
from alma.progress import silent

WEIGHTS = Path(__file__).parent / "weights"


class Transformer(nn.Module):
    """Patches of 4×4 pixels, with attention on both sides of eight numbers a patch."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        block = nn.TransformerEncoderLayer(
            width, 3, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.embed, self.pixels = nn.Linear(48, width), nn.Linear(width, 48)
        self.position = nn.Parameter(0.02 * torch.randn(64, width))
        self.encoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.narrow, self.widen = nn.Linear(width, 8), nn.Linear(8, width)
        self.decoder = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)

    def forward(self, images: Tensor) -> Tensor:
        patches = nn.functional.pixel_unshuffle(2 * images - 1, 4).flatten(2).mT
        code = self.narrow(self.encoder(self.embed(patches) + self.position))
        patches = self.pixels(self.decoder(self.widen(code) + self.position))
        return nn.functional.pixel_shuffle(patches.mT.unflatten(2, (8, 8)), 4).sigmoid()


class Recurrent(nn.Module):
    """One LSTM sums a window up in its last state, and another unrolls that."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.LSTM(4, width, batch_first=True)
        self.decoder = nn.LSTM(width, width, batch_first=True)
        self.readings = nn.Linear(width, 4)

    def forward(self, windows: Tensor) -> Tensor:
        code = self.encoder(4 * windows - 2)[0][:, -1:]
        unrolled = self.decoder(code.expand(-1, windows.shape[1], -1))[0]
        return self.readings(unrolled).flip(1).sigmoid()


class DiffusersVAE(nn.Module):
    """Stable Diffusion's `AutoencoderKL`, narrowed. It decodes the posterior's mean."""

    def __init__(self) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        self.vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(8, 16, 32, 32),
            norm_num_groups=1,
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.vae(2 * images - 1).sample / 2 + 0.5


NETWORKS = {"transformer": Transformer, "recurrent": Recurrent, "diffusers_vae": DiffusersVAE}


def crops(count: int, side: int, names=demo.AUDITED_PHOTOGRAPHS) -> Tensor:
    folder, reading = demo.photograph_folder(), DataOptions(size=(side, side), crops=count)
    return open_pictures([folder / n for n in names], folder, reading, silent).take(range(count))


def windows(count: int, seed: int) -> Tensor:
    """Return 32 readings of four sensors, which mix two slow waves."""
    draws = torch.rand(3, count, 1, 2, generator=torch.Generator().manual_seed(seed))
    (size, speed, phase), time = draws, torch.linspace(0, 1, 32)[:, None]
    waves = size * torch.sin(2 * math.pi * ((0.3 + 1.2 * speed) * time + phase))
    return 0.5 + 0.3 * waves @ torch.tensor([[1.0, 0.0, 0.7, -0.5], [0.0, 1.0, 0.7, 0.9]])


def trained(name: str) -> nn.Module:
    model = NETWORKS[name]()
    model.load_state_dict(load_file(WEIGHTS / f"{name}.safetensors"))
    return model.eval().requires_grad_(False)


def inputs(name: str) -> Tensor:
    if name == "recurrent":
        return windows(128, seed=1)
    return crops(32, 32) if name == "transformer" else crops(2, 256)


def train(name: str) -> None:
    torch.manual_seed(0)
    side, batch, steps, rate = {
        "transformer": (32, 16, 1200, 4e-3),
        "recurrent": (None, 32, 2500, 1e-2),
        "diffusers_vae": (32, 16, 1500, 2e-3),
    }[name]
    data = crops(3000, side, demo.TRAINING_PHOTOGRAPHS) if side else windows(20_000, seed=0)
    model = NETWORKS[name]()
    adam = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        some = data[torch.randint(len(data), (batch,))]
        adam.zero_grad()
        nn.functional.mse_loss(model(some), some).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        adam.step()
        schedule.step()
    WEIGHTS.mkdir(exist_ok=True)
    save_file({k: v.half() for k, v in model.state_dict().items()}, WEIGHTS / f"{name}.safetensors")
    error = nn.functional.mse_loss(trained(name)(inputs(name)), inputs(name))
    print(f"{name}: {-10 * error.log10():.1f} dB on the inputs that are attacked", flush=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or NETWORKS:
        train(chosen)

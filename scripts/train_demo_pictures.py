"""Train the demo's picture model on scikit-image's photographs, and write its weights.

python scripts/train_demo_pictures.py src/alma/demo/model
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from alma import demo
from alma.data.image.pixels import decode
from alma.demo.networks import Tokeniser


def at_several_sizes(name: str) -> list[Tensor]:
    photograph = decode(demo.photograph_folder() / name).expand(-1, 3, -1, -1)
    shorter = min(photograph.shape[2:])
    return [
        interpolate(photograph, scale_factor=side / shorter, mode="bilinear", antialias=True)[0]
        for side in (72, 96, 128, 160, 224, 320)
    ]


def augmented(picture: Tensor, side: int) -> Tensor:
    """Cut a square, then turn and recolour it: eight photographs are too few as they are."""
    top, left = (int(torch.randint(size - side + 1, ())) for size in picture.shape[1:])
    square = picture[torch.randperm(3), top : top + side, left : left + side]
    square = square.rot90(int(torch.randint(4, ())), (1, 2))
    square = square.flip(2) if torch.rand(()) < 0.5 else square
    return (square * (0.6 + 0.7 * torch.rand(3, 1, 1))).clamp(0, 1)


def train(model: nn.Module, steps: int, side: int, batch: int, loss: Callable) -> nn.Module:
    pictures = [sized for name in demo.TRAINING_PHOTOGRAPHS for sized in at_several_sizes(name)]
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05)
    for _ in range(steps):
        chosen = torch.randint(len(pictures), [batch])
        crops = torch.stack([augmented(pictures[number], side) for number in chosen])
        optimizer.zero_grad()
        loss(model(crops.to(memory_format=torch.channels_last)), crops).backward()
        optimizer.step()
        schedule.step()
    return model.to(memory_format=torch.contiguous_format).requires_grad_(False)


def main(out: Path, steps: int) -> None:
    torch.manual_seed(0)
    model = train(Tokeniser(), steps, side=32, batch=16, loss=nn.functional.mse_loss)
    out.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), out / "pictures.safetensors")
    crops = demo.shown_crops()
    unseen = crops.take(range(len(crops)))
    psnr = -10 * (model(unseen) - unseen).square().mean((1, 2, 3)).log10()
    print(f"Mean PSNR on the demo's pictures: {psnr.mean():.1f} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=10_000)
    main(**vars(parser.parse_args()))

"""A small residual autoencoder that amplifies nothing. Run this file to train it again."""

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from benchmarks.unseen import WEIGHTS
from scripts.train_demo_pictures import train


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.first = nn.GroupNorm(4, width), nn.Conv2d(width, width, 3, padding=1)
        self.act, self.second = nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.act(self.first(self.norm(features))))


class PictureAutoencoder(nn.Module):
    """A small relative of latent diffusion's autoencoders: 32 values for each 8×8 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 8, 4, 2), Residual(32),
            nn.Conv2d(32, 64, 4, 2, 1), Residual(64), nn.Conv2d(64, 32, 1),
        )  # fmt: skip
        self.decoder = nn.Sequential(
            nn.Conv2d(32, 64, 1), Residual(64), nn.ConvTranspose2d(64, 32, 4, 2, 1),
            Residual(32), nn.ConvTranspose2d(32, 3, 8, 4, 2),
        )  # fmt: skip

    def forward(self, pictures: Tensor) -> Tensor:
        return (self.decoder(self.encoder(2 * pictures - 1)) + 1) / 2


def trained() -> nn.Module:
    model = PictureAutoencoder()
    model.load_state_dict(load_file(WEIGHTS / "residual.safetensors"))
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    model = train(PictureAutoencoder(), 6000, side=64, batch=8, loss=nn.functional.l1_loss)
    save_file(model.state_dict(), WEIGHTS / "residual.safetensors")

"""The bundled networks, written as a user would write them. `scripts/` trains them."""

from torch import Tensor, nn


class Detector(nn.Module):
    """A dense autoencoder for scaled rows. A row that it cannot reconstruct is an anomaly."""

    def __init__(self, columns: int = 14, width: int = 32, latent: int = 7) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(columns, width), nn.Tanh(), nn.Linear(width, latent))
        self.decoder = nn.Sequential(nn.Linear(latent, width), nn.Tanh(), nn.Linear(width, columns))

    def forward(self, rows: Tensor) -> Tensor:
        return self.decoder(self.encoder(rows))


class SlidingDetector(nn.Module):
    """The same for windows of (time, columns). Each code also sees its neighbours in time."""

    def __init__(self, columns: int = 14, width: int = 32, latent: int = 7) -> None:
        super().__init__()
        first = nn.Conv1d(columns, width, 3, padding=1, padding_mode="replicate")
        self.encoder = nn.Sequential(first, nn.Tanh(), nn.Conv1d(width, latent, 1))
        self.decoder = nn.Sequential(nn.Linear(latent, width), nn.Tanh(), nn.Linear(width, columns))

    def forward(self, windows: Tensor) -> Tensor:
        return self.decoder(self.encoder(windows.mT).mT)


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

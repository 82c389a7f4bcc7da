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


class Bits(nn.Module):
    """Keeps the sign of each value. In training, the gradient passes straight through."""

    def forward(self, latent: Tensor) -> Tensor:
        squashed = latent.tanh()
        return squashed + (squashed.sign() - squashed).detach()


class Tokeniser(nn.Module):
    """One token of 16 bits for each 4×4 pixels, with no codebook, as in MAGVIT-v2."""

    def __init__(self, bits: int = 16) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 8, 4, 2), nn.SiLU(),
            nn.Conv2d(32, 64, 3, padding=1), nn.SiLU(), nn.Conv2d(64, bits, 1),
        )  # fmt: skip
        self.quantiser = Bits()
        self.decoder = nn.Sequential(
            nn.Conv2d(bits, 64, 3, padding=1), nn.SiLU(),
            nn.Conv2d(64, 32, 3, padding=1), nn.SiLU(),
            nn.Conv2d(32, 3 * 4 * 4, 3, padding=1), nn.PixelShuffle(4),
        )  # fmt: skip

    def forward(self, pictures: Tensor) -> Tensor:
        return (self.decoder(self.quantiser(self.encoder(4 * pictures - 2))) + 2) / 4

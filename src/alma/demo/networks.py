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
